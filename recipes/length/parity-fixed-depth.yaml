extends: length/parity
description: "Baseline: the whole answer at once, without a loop"
cost: 3 minutes on 2 cores

data: {curriculum: {every: 160}}

model:
  layers: 4
  loops: {class_path: icl_lightning.FixedLoops, init_args: {loops: 1}}
  halting: {class_path: icl_lightning.FixedHalting, init_args: {loops: 1}}
  optimizer: {lr: 0.003}

trainer: {max_steps: 5900}  # The time that length/parity takes.

evaluate: {confidence: null, confidence_per_example: null}

expect:
  - {metric: exact_match, x: 20, at_least: 0.8, source: measured with a margin}
  - {metric: exact_match, x: 40, at_most: 0.7, source: measured with a margin}
