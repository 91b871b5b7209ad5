extends: length/bases/looped
description: One looped block counts the ones among 19 bits in binary, and on most seeds among 40
cost: 4 minutes on one core

data:
  class_path: icl_lightning.BinarySumTask
  init_args:
    length: 19
    vary_density: true  # With fair bits, training has almost no count of 16 or more, and 40 bits have little else.
    batch_size: 32
    lengths_per_batch: 4
    validation_examples: 128
    curriculum:
      class_path: icl_lightning.RampCurriculum
      init_args: {start: {length: 2}, increment: {length: 1}, every: 50}

# Half the inputs of 40 bits have more ones than any of training, so a table of known counts is not enough.
model:
  gated_mlp: true
  injection: false
  mask: {class_path: icl_lightning.WindowMask, init_args: {size: 2}}
  optimizer: {weight_decay: 0.4}

trainer: {max_steps: 4500}

evaluate:
  standard: {data: {test_lengths: [10, 19, 24, 30, 40, 60]}}
  oracle: {data: &lengths {test_lengths: [10, 15, 19, 24, 30, 40]}}
  confidence: {data: *lengths}
  confidence_per_example: {data: *lengths}

expect:
  - {evaluation: oracle, metric: exact_match, x: 19, at_least: 0.9, source: this project's target}
  - {metric: exact_match, x: 24, at_least: 0.9, source: this project's target}
  - {metric: exact_match, x: 40, at_least: 0.9, source: this project's target}
