extends: regression/linear-d5
description: Least squares at d = 10, with gated linear attention
cost: x

data:
  init_args: {dims: 10, points: 21, batch_size: 32}

model:
  init_args: {layers: 8, width: 48}

trainer:
  max_steps: 2000

expect:
  - {metric: error, x: 20, at_most: 0.01, source: this project's target}
