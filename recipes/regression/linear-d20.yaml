extends: regression/linear
description: The paper's task (d = 20) on a CPU, with gated linear attention
cost: x

data:
  init_args: {dims: 20, points: 41, batch_size: 32}

model:
  init_args:
    layers: 12
    width: 64
    heads: 2
    mixer: linear
    gated: true
    mlp_ratio: 0
    norm: soft
    final_norm: false
    init_std: 0.02
    optimizer:
      init_args: {lr: 0.005, weight_decay: 0.02}

trainer:
  max_steps: 18_000
  val_check_interval: 1000
  precision: 32-true  # The bounds below were measured in float32, and are near bfloat16's rounding.

expect:
  - {metric: error, x: 40, at_most: 0.02, source: this project's target}
