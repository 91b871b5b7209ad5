extends: length/parity
description: "Baseline: next-token prediction with 10 loops of one block"
cost: 3 minutes on 2 cores

data: {format: next_token, curriculum: {every: 80}}

model:
  layers: 1
  loops: {class_path: icl_lightning.FixedLoops, init_args: {loops: 10}}
  halting: {class_path: icl_lightning.FixedHalting, init_args: {loops: 10}}
  optimizer: {lr: 0.003}

trainer: {max_steps: 2800}  # The time that length/parity takes.

evaluate: {confidence: null, confidence_per_example: null}

expect:
  - {metric: exact_match, x: 20, at_least: 0.8, source: measured with a margin}
  - {metric: exact_match, x: 40, at_most: 0.9, source: measured with a margin}
