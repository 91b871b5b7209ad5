extends: length/copy
description: Trained on further loops too, the copying model holds its answer, and stops when that settles
cost: 2 minutes on one core

model:
  hold: 6
  optimizer: {weight_decay: 0.1}  # Without it, the state settles too slowly.
  # While the model works, a loop moves some token of the answer by more than its norm. After that, by far less.
  halting: {class_path: icl_lightning.ConvergenceHalting, init_args: {tolerance: 0.6, watch: answer}}

trainer: {max_steps: 1000}

evaluate:
  standard: {examples: 768, data: {test_lengths: [10, 19, 30]}}
  learned: null
  confidence: null
  confidence_per_example: null

expect:
  - {metric: exact_match, x: 19, at_least: 0.9, source: this project's target}
