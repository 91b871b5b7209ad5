extends: length/unique-set
description: "Baseline: next-token prediction on unique set"
cost: 5 minutes on 2 cores

data: {format: next_token, curriculum: {every: 400}}

model:
  layers: 4
  loops: {class_path: icl_lightning.FixedLoops, init_args: {loops: 1}}
  halting: {class_path: icl_lightning.FixedHalting, init_args: {loops: 1}}
  optimizer: {lr: 0.003}

trainer: {max_steps: 8000}  # The time that length/unique-set takes.

evaluate: {confidence: null, confidence_per_example: null}

expect:
  - {metric: exact_match, x: 10, at_least: 0.8, source: measured with a margin}
  - {metric: exact_match, x: 20, at_most: 0.2, source: measured with a margin}
