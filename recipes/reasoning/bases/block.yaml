# One small block that writes a chain. A recipe adds the task.
seed: 0

model:
  class_path: icl_lightning.Transformer
  init_args:
    layers: 1
    width: 48
    heads: 3
    convolution: 2
    tokens: plain
    positions: icl_lightning.LearnedPositions
    optimizer: {class_path: icl_lightning.Muon, init_args: {lr: 0.005, adam_lr: 0.003}}

compile: false

trainer:
  max_steps: 8000  # Far more than a chain needs. The suite's staged variants have 9 stages of 800.
  gradient_clip_val: 1.0
  precision: 32-true  # At this width bfloat16 is slower.

evaluate:
  standard:
    examples: 2048
    data: {test_lengths: [1, 2, 4, 8]}
    solvers: {exact: icl_lightning.ExactSolver}
