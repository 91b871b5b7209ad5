extends: reasoning/bases/block
description: One block follows 4 hops through 24 letters, by writing down each place that it reaches
cost: 100 seconds on one core

data:
  class_path: icl_lightning.HopsTask
  init_args:
    letters: 24
    length: 4
    format: chain
    batch_size: 32
    lengths_per_batch: 4
    # A model without a chain finds 4 hops only after it has learned fewer.
    curriculum:
      class_path: icl_lightning.RampCurriculum
      init_args: {start: {length: 1}, increment: {length: 1}, every: 250}

model:
  optimizer: {lr: 0.01, adam_lr: 0.01}

evaluate:
  standard: {data: {test_lengths: [1, 2, 3, 4]}}

expect:
  - {metric: answer, x: 4, at_least: 0.9, source: this project's target}
