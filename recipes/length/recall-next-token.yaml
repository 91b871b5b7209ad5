extends: length/recall
description: "Baseline: next-token prediction on recall"
cost: 1 minute on 2 cores

data: {format: next_token, curriculum: {every: 70}}

model:
  layers: 4
  loops: {class_path: icl_lightning.FixedLoops, init_args: {loops: 1}}
  halting: {class_path: icl_lightning.FixedHalting, init_args: {loops: 1}}
  optimizer: {lr: 0.003}

trainer: {max_steps: 1100}  # The time that length/recall takes.

evaluate: {confidence: null, confidence_per_example: null}

expect:
  - {metric: exact_match, x: 10, at_least: 0.9, source: measured with a margin}
  - {metric: exact_match, x: 40, at_least: 0.9, source: measured with a margin}
