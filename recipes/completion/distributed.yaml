extends: completion/centralized
description: Three heads, each reading a third of the columns, learn to complete a matrix together
cost: 90 seconds on one core

data:
  init_args: {batch_size: 96, max_training_norm: 80}

model:
  init_args:
    machines: 3
    init_std: 0.12
    optimizer:
      init_args: {lr: 0.004}

trainer:
  max_steps: 4000

evaluate:
  standard:
    solvers: {eagle_4_steps: null}

expect:
  - {metric: error, at_most: 0.007, source: this project's target}
