extends: length/addition
description: "Baseline: next-token prediction on addition"
cost: 5 minutes on 2 cores

data: {format: next_token, curriculum: {every: 150}}

model:
  layers: 4
  loops: {class_path: icl_lightning.FixedLoops, init_args: {loops: 1}}
  halting: {class_path: icl_lightning.FixedHalting, init_args: {loops: 1}}
  optimizer: {lr: 0.003}

trainer: {max_steps: 4100}  # The time that length/addition takes.

evaluate: {confidence: null, confidence_per_example: null}

expect:
  - {metric: exact_match, x: 5, at_least: 0.9, source: measured with a margin}
  - {metric: exact_match, x: 25, at_most: 0.1, source: measured with a margin}
