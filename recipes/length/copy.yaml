extends: length/parity
description: One looped block learns to copy 19 bits, and copies 40
cost: 2 minutes on 2 cores

data:
  class_path: icl_lightning.CopyTask
  init_args:
    length: 19
    batch_size: 32
    lengths_per_batch: 4
    validation_examples: 128
    curriculum:
      class_path: icl_lightning.RampCurriculum
      init_args: {start: {length: 2}, increment: {length: 1}, every: 25}

model:
  init_args:
    loops: {extra: 0}

trainer:
  max_steps: 650  # Later, the steps that go astray can unsettle the answer at the right loop.

evaluate:
  standard:
    data: &lengths {test_lengths: [10, 19, 25, 30, 35, 40]}
  confidence: {data: *lengths}
  confidence_per_example: {data: *lengths}

expect:
  - {metric: exact_match, x: 30, at_least: 0.9, source: this project's target}
