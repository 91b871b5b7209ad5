extends: length/copy
description: "Baseline: next-token prediction on copy"
cost: 1 minute on 2 cores

data: {format: next_token, curriculum: {every: 50}}

model:
  layers: 4
  loops: {class_path: icl_lightning.FixedLoops, init_args: {loops: 1}}
  halting: {class_path: icl_lightning.FixedHalting, init_args: {loops: 1}}
  optimizer: {lr: 0.01}

trainer: {max_steps: 3000}  # The time that length/copy takes.

evaluate: {confidence: null, confidence_per_example: null}

expect:
  - {metric: exact_match, x: 30, at_most: 0.5, source: measured with a margin}
