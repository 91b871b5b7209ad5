extends: regression/bases/delta-rule
description: The paper's largest task (d = 50), with the delta rule
cost: 10 minutes on one core with bfloat16

data:
  dims: 50
  points: 101
  batch_size: 8
  loss: absolute_error
  # A short ramp nearly halves the early error. A slow one is worse than none.
  curriculum:
    class_path: icl_lightning.RampCurriculum
    init_args: {start: {dims: 10}, increment: {dims: 2}, every: 10}

model:
  layers: 12
  width: 112
  heads: 1
  norm: scale-free  # With none, the error explodes on inputs three times as large.
  optimizer: {lr: 0.007}

compile: true

trainer: {max_steps: 8000, val_check_interval: 4000, precision: null}

expect:
  - {metric: error, x: 100, at_most: 0.02, source: this project's target}
  - {evaluation: inputs_thrice, metric: error, x: 100, at_most: 0.02, source: this project's target}
