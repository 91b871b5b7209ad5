extends: length/bases/places
description: Told each digit's significance, two layers learn to multiply 10 digits by 2, and often manage 1,000
cost: 3 minutes on one core

data:
  class_path: icl_lightning.MultiplicationTask
  init_args:
    base: 10
    format: next_token
    length: 10
    batch_size: 64
    lengths_per_batch: 1
    validation_examples: 128

trainer: {max_steps: 6000}

evaluate:
  standard: {examples: 384, data: {test_lengths: [10, 100, 1000]}}

expect:
  - {metric: exact_match, x: 10, at_least: 0.9, source: this project's target}
