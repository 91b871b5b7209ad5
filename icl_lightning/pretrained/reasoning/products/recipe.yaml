format: 3
description: One block multiplies 8 elements of the group S3, by writing down the running products
cost: 25 seconds on one core
seed: 0
data:
  class_path: icl_lightning.ProductsTask
  init_args:
    group: S3
    slots: 8
    length: 8
    test_lengths: null
    format: chain
    stage_steps: null
    pauses: 0
    lengths_per_batch: 4
    batch_size: 32
    curriculum: null
    eval_seed: 0
    validation_examples: 256
model:
  class_path: icl_lightning.Transformer
  init_args:
    layers: 1
    width: 48
    heads: 3
    mixer: softmax
    gated: false
    convolution: 2
    mlp_ratio: 2
    gated_mlp: false
    norm: layer
    post_norm: false
    final_norm: true
    bias: false
    dropout: 0.0
    init_std: 0.08
    mask:
      class_path: icl_lightning.CausalMask
      init_args: {}
    positions:
      class_path: icl_lightning.LearnedPositions
      init_args:
        length: null
    tokens: plain
    soft_signs: false
    optimizer:
      class_path: icl_lightning.Muon
      init_args:
        lr: 0.005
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
compile: false
trainer:
  max_steps: 8000
  gradient_clip_val: 1.0
  precision: 32-true
checkpoints:
  every: 500
  keep_every: 0
  keep_per_decade: 0
evaluate:
  standard:
    examples: 2048
    solvers:
      exact:
        class_path: icl_lightning.ExactSolver
        init_args: {}
    data:
      test_lengths:
      - 1
      - 2
      - 4
      - 8
    model: {}
    shifts: []
    track: []
    split: test
    step: null
    samples: 1
    temperature: 1.0
expect:
- metric: answer
  evaluation: standard
  predictor: model
  x: 8
  relative_to: null
  at_least: 0.95
  at_most: null
  source: this project's target
