extends: length/bases/looped
description: Told no significance, one looped block learns to add decimal numbers of 8 digits
cost: 3 minutes on one core

data:
  class_path: icl_lightning.AdditionTask
  init_args:
    base: 10
    length: 8
    batch_size: 32
    lengths_per_batch: 4
    validation_examples: 64
    curriculum:
      class_path: icl_lightning.RampCurriculum
      init_args: {start: {length: 2}, increment: {length: 1}, every: 500}

model:
  width: 96
  gated_mlp: true
  injection: false
  mixer: {class_path: icl_lightning.SoftmaxAttention, init_args: {jitter: 2.5}}

trainer: {max_steps: 5000, precision: null}

evaluate:
  standard: {examples: 512, data: {test_lengths: [8, 12, 16, 24]}}
  oracle: null
  confidence: null
  confidence_per_example: null

expect:
  - {metric: exact_match, x: 8, at_least: 0.95, source: this project's target}
