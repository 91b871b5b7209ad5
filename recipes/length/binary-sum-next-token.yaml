extends: length/binary-sum
description: "Baseline: next-token prediction on binary sum"
cost: 3 minutes on 2 cores

data: {format: next_token, curriculum: {every: 100}}

model:
  layers: 4
  loops: {class_path: icl_lightning.FixedLoops, init_args: {loops: 1}}
  halting: {class_path: icl_lightning.FixedHalting, init_args: {loops: 1}}
  optimizer: {lr: 0.003}

trainer: {max_steps: 5000}  # The time that length/binary-sum takes.

evaluate: {confidence: null, confidence_per_example: null}

expect:
  - {metric: exact_match, x: 19, at_least: 0.8, source: measured with a margin}
  - {metric: exact_match, x: 40, at_most: 0.1, source: measured with a margin}
