extends: completion/centralized
description: Three heads, each reading a third of the columns, learn to complete a matrix together
cost: 1 minute on 2 cores

model:
  init_args: {machines: 3}

expect:
  - {metric: error, at_most: 0.005, source: this project's target}
