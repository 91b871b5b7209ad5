extends: length/multiplication
description: "Baseline: next-token prediction on multiplication"
cost: 4 minutes on 2 cores

data: {format: next_token, curriculum: {every: 200}}

model:
  layers: 4
  loops: {class_path: icl_lightning.FixedLoops, init_args: {loops: 1}}
  halting: {class_path: icl_lightning.FixedHalting, init_args: {loops: 1}}
  optimizer: {lr: 0.003}

trainer: {max_steps: 5200}  # The time that length/multiplication takes.

evaluate: {confidence: null, confidence_per_example: null}

expect:
  - {metric: exact_match, x: 11, at_least: 0.9, source: measured with a margin}
  - {metric: exact_match, x: 20, at_most: 0.4, source: measured with a margin}
