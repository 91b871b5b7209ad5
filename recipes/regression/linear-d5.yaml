extends: regression/linear
description: The quickest way to a model that does least squares (d = 5), with gated linear attention
cost: x

model:
  init_args:
    layers: 4
    width: 32
    heads: 2
    mixer: linear
    gated: true
    mlp_ratio: 0
    norm: soft
    final_norm: false
    init_std: 0.02

trainer:
  max_steps: 600
