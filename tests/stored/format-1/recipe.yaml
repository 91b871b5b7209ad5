format: 1
description: ''
cost: ''
seed: 0
data:
  class_path: icl_lightning.FunctionTask
  init_args:
    dims: 3
    points: 7
    functions:
      class_path: icl_lightning.LinearFunctions
    score_from: 0
    batch_size: 12
    curriculum:
      class_path: icl_lightning.RampCurriculum
      init_args:
        start:
          dims: 1
          points: 3
        increment:
          dims: 1
          points: 2
        every: 4
    eval_seed: 0
    validation_examples: 129
model:
  class_path: icl_lightning.Transformer
  init_args:
    layers: 1
    width: 8
    heads: 2
    mixer: softmax
    gated: false
    mlp_ratio: 2
    norm: layer
    final_norm: true
    bias: false
    init_std: 0.08
    mask:
      class_path: icl_lightning.CausalMask
    positions:
      class_path: icl_lightning.LearnedPositions
      init_args:
        length: null
    tokens: paired
    optimizer:
      class_path: icl_lightning.Muon
      init_args:
        lr: 0.01
        momentum: 0.95
        weight_decay: 0.0
        adam_lr: 0.003
        betas:
        - 0.9
        - 0.99
    schedule:
      class_path: icl_lightning.RateSchedule
      init_args:
        warmup_steps: 3
        decay: linear
        decay_share: 1.0
init_from: null
compile: auto
trainer:
  max_steps: 12
  log_every_n_steps: 2
  gradient_clip_val: 1.0
  accelerator: cpu
  precision: 32-true
checkpoints:
  every: 4
  keep_every: 0
  keep_per_decade: 0
evaluate:
  standard:
    examples: 40
    solvers:
      least_squares:
        class_path: icl_lightning.LeastSquares
    data: {}
    model: {}
expect:
- metric: error
  evaluation: standard
  predictor: model
  x: 6
  at_least: null
  at_most: 100.0
  source: ''
