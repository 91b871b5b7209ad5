format: 2
description: Five layers of linear attention learn to complete a matrix, and their weights spell out EAGLE
cost: 1 minute on one core
seed: 0
data:
  class_path: icl_lightning.CompletionTask
  init_args:
    rows: 18
    columns: 18
    hidden_rows: 2
    hidden_columns: 2
    rank: 10
    decay: 0.7
    noise_variance: 0.0
    training_scale: 1.7
    max_training_norm: 96.0
    batch_size: 128
    curriculum: null
    eval_seed: 0
    validation_examples: 256
model:
  class_path: icl_lightning.CompletionTransformer
  init_args:
    layers: 5
    machines: 1
    sketch: null
    init_std: 0.02
    optimizer:
      class_path: icl_lightning.Muon
      init_args:
        lr: 0.003
        momentum: 0.95
        weight_decay: 0.0
        adam_lr: 0.003
        betas:
        - 0.9
        - 0.99
    schedule:
      class_path: icl_lightning.RateSchedule
      init_args:
        warmup_steps: 50
        decay: linear
        decay_share: 1.0
init_from: null
compile: auto
trainer:
  max_steps: 5000
  gradient_clip_val: 0.01
  precision: 32-true
checkpoints:
  every: 500
  keep_every: 0
  keep_per_decade: 0
evaluate:
  standard:
    examples: 1280
    solvers:
      direct:
        class_path: icl_lightning.CompletionSolver
        init_args:
          method: direct
          max_iterations: 1000
      eagle_5_steps:
        class_path: icl_lightning.CompletionSolver
        init_args:
          method: eagle
          max_iterations: 5
    data: {}
    model: {}
    shifts: []
    track: []
    split: test
    step: null
expect:
- metric: error
  evaluation: standard
  predictor: model
  x: null
  relative_to: null
  at_least: null
  at_most: 0.001
  source: 'published, roughly: Lutz et al. 2025'
