format: 2
description: On the paper's five tokens a fact, two layers learn to copy, and one head of the second carries the answer
cost: 1 minute on one core
seed: 0
data:
  class_path: icl_lightning.AlgebraTask
  init_args:
    facts: 24
    symbols: 16
    structures: null
    table: null
    mix: 0.7
    distribution: standard
    format: tokens
    mixture: null
    never_identity: null
    batch_size: 16
    curriculum:
      class_path: icl_lightning.RampCurriculum
      init_args:
        start:
          cells: 4
        increment:
          cells: 1
        every: 50
    eval_seed: 0
    validation_examples: 128
model:
  class_path: icl_lightning.Transformer
  init_args:
    layers: 2
    width: 96
    heads: 2
    mixer: softmax
    gated: false
    convolution: null
    mlp_ratio: 2
    gated_mlp: false
    norm: rms
    post_norm: false
    final_norm: true
    bias: false
    dropout: 0.0
    init_std: 0.08
    mask:
      class_path: icl_lightning.CausalMask
      init_args: {}
    positions:
      class_path: icl_lightning.RotaryPositions
      init_args:
        base: 10000.0
    tokens: plain
    soft_signs: false
    optimizer:
      class_path: icl_lightning.Muon
      init_args:
        lr: 0.01
        momentum: 0.95
        weight_decay: 0.02
        adam_lr: 0.005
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
  max_steps: 1500
  gradient_clip_val: 1.0
  val_check_interval: 500
checkpoints:
  every: 500
  keep_every: 0
  keep_per_decade: 0
evaluate:
  copy:
    examples: 1280
    solvers: {}
    data:
      distribution: copy
    model: {}
    shifts: []
    track:
    - accuracy
    split: test
    step: null
  commute:
    examples: 1280
    solvers: {}
    data:
      distribution: commute
    model: {}
    shifts: []
    track:
    - accuracy
    split: test
    step: null
expect:
- metric: accuracy
  evaluation: copy
  predictor: model
  x: 24
  relative_to: null
  at_least: 0.97
  at_most: null
  source: 'this project''s target; published: 1.00'
- metric: accuracy
  evaluation: commute
  predictor: model
  x: 24
  relative_to: null
  at_least: 0.9
  at_most: null
  source: 'this project''s target; published: 0.99'
