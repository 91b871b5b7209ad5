extends: length/copy
description: "Baseline: next-token prediction on copy"
cost: 2 minutes on 2 cores

data: {format: next_token, curriculum: {every: 50}}

model:
  layers: 4
  loops: {class_path: icl_lightning.FixedLoops, init_args: {loops: 1}}
  halting: {class_path: icl_lightning.FixedHalting, init_args: {loops: 1}}
  optimizer: {lr: 0.003}

trainer: {max_steps: 1600}  # The time that length/copy takes.

evaluate: {confidence: null, confidence_per_example: null}

expect:
  - {metric: exact_match, x: 19, at_least: 0.8, source: measured with a margin}
  - {metric: exact_match, x: 40, at_most: 0.1, source: measured with a margin}
