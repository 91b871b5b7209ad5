description: "Baseline: with rotary positions, three layers learn to add 4 digits in base 4, and fail on more"
cost: 1 minute on one core
seed: 0

# The problem of the suite `positions`. It is so small that a model with no positions learns it too.
data:
  class_path: icl_lightning.AdditionTask
  init_args:
    base: 4
    order: low_first
    format: next_token
    length: 4
    batch_size: 32
    lengths_per_batch: 2
    validation_examples: 128
    curriculum:
      class_path: icl_lightning.RampCurriculum
      init_args: {start: {length: 2}, increment: {length: 1}, every: 100}

model:
  class_path: icl_lightning.Transformer
  init_args:
    layers: 3
    width: 64
    heads: 2
    gated_mlp: true
    norm: rms
    tokens: paired
    positions: {class_path: icl_lightning.RotaryPositions, init_args: {base: 100}}
    optimizer:
      class_path: icl_lightning.Muon
      init_args: {lr: 0.005, adam_lr: 0.003, weight_decay: 0.1}
    schedule:
      class_path: icl_lightning.RateSchedule
      init_args: {warmup_steps: 20, decay_share: 0.67}

compile: false

trainer:
  max_steps: 4000
  gradient_clip_val: 1.0
  precision: 32-true  # At this width bfloat16 is slower.

evaluate:
  standard: {examples: 1280, data: {test_lengths: [4, 5, 6, 7, 8]}}

expect:
  - {metric: exact_match, x: 4, at_least: 0.9, source: a fair baseline has learned its training range}
  - {metric: exact_match, x: 8, at_most: 0.1, source: this project's target}
