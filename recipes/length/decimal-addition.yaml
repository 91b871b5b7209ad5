extends: length/bases/places
description: Told each digit's significance, two layers learn to add numbers of 10 digits, and add 1,000
cost: 90 seconds on one core

data:
  class_path: icl_lightning.AdditionTask
  init_args:
    base: 10
    order: reversed_answer
    format: next_token
    length: 10
    batch_size: 64
    lengths_per_batch: 2
    validation_examples: 128

model:
  # A digit of the sum needs its own column, and the one before, whose digits give away the carry.
  positions: {reach: 1}

evaluate:
  standard: {examples: 384, data: {test_lengths: [10, 100, 1000]}}
  long-carries: {examples: 128, data: {long_carries: 0.9, test_lengths: [100]}}

expect:
  - {metric: exact_match, x: 1000, at_least: 0.95, source: this project's target}
  - {evaluation: long-carries, metric: exact_match, x: 100, at_least: 0.95, source: this project's target}
