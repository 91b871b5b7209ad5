format: 3
description: Told each digit's significance, two layers learn to add numbers of 10 digits, and add 1,000
cost: 90 seconds on one core
seed: 0
data:
  class_path: icl_lightning.AdditionTask
  init_args:
    base: 10
    order: reversed_answer
    unequal: false
    long_carries: 0.0
    length: 10
    test_lengths: null
    format: next_token
    stage_steps: null
    pauses: 0
    lengths_per_batch: 2
    batch_size: 64
    curriculum: null
    eval_seed: 0
    validation_examples: 128
model:
  class_path: icl_lightning.Transformer
  init_args:
    layers: 2
    width: 64
    heads: 4
    mixer: softmax
    gated: false
    convolution: null
    mlp_ratio: 2
    gated_mlp: true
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
      class_path: icl_lightning.RelativePlaces
      init_args:
        reach: 1
    tokens: paired
    soft_signs: false
    optimizer:
      class_path: icl_lightning.Muon
      init_args:
        lr: 0.01
        momentum: 0.95
        weight_decay: 0.05
        adam_lr: 0.01
        betas:
        - 0.9
        - 0.99
    schedule:
      class_path: icl_lightning.RateSchedule
      init_args:
        warmup_steps: 20
        decay: linear
        decay_share: 1.0
init_from: null
compile: false
trainer:
  max_steps: 2500
  gradient_clip_val: 1.0
  precision: 32-true
checkpoints:
  every: 500
  keep_every: 0
  keep_per_decade: 0
evaluate:
  standard:
    examples: 384
    solvers: {}
    data:
      test_lengths:
      - 10
      - 100
      - 1000
    model: {}
    shifts: []
    track: []
    split: test
    step: null
    samples: 1
    temperature: 1.0
  long-carries:
    examples: 128
    solvers: {}
    data:
      long_carries: 0.9
      test_lengths:
      - 100
    model: {}
    shifts: []
    track: []
    split: test
    step: null
    samples: 1
    temperature: 1.0
expect:
- metric: exact_match
  evaluation: standard
  predictor: model
  x: 1000
  relative_to: null
  at_least: 0.95
  at_most: null
  source: this project's target
- metric: exact_match
  evaluation: long-carries
  predictor: model
  x: 100
  relative_to: null
  at_least: 0.95
  at_most: null
  source: this project's target
