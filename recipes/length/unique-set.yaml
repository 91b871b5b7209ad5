extends: length/parity
description: Two looped blocks drop the repeats among 10 symbols
cost: 3 minutes on one core

data:
  class_path: icl_lightning.UniqueSetTask
  init_args:
    length: 10
    batch_size: 32
    lengths_per_batch: 4
    validation_examples: 128
    curriculum:
      class_path: icl_lightning.RampCurriculum
      init_args: {start: {length: 2, symbols: 4}, increment: {length: 1, symbols: 1}, every: 120}

model:
  init_args:
    layers: 2
    heads: 2
    width: 64
    gated_mlp: true
    injection: false
    loops: {extra: 0}

trainer:
  max_steps: 2400

evaluate:
  standard:
    data: &lengths {test_lengths: [4, 7, 10, 12, 15, 20]}
  learned: {data: *lengths}
  confidence: {data: *lengths}
  confidence_per_example: {data: *lengths}

expect:
  - {metric: exact_match, x: 10, at_least: 0.9, source: this project's target}
