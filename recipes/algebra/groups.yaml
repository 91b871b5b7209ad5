description: A small transformer learns to reason about groups whose symbols change in every sequence
seed: 0

data:
  class_path: icl_lightning.AlgebraTask
  init_args:
    facts: 64
    unrepeated: 0.5
    batch_size: 16

model:
  class_path: icl_lightning.Transformer
  init_args:
    layers: 3
    width: 128
    heads: 4
    gated: true
    gated_mlp: true
    mlp_ratio: 1
    positions: icl_lightning.NoPositions
    optimizer:
      class_path: icl_lightning.Muon
      init_args: {lr: 0.01, adam_lr: 0.005}

trainer:
  max_steps: 1500
  gradient_clip_val: 1.0
