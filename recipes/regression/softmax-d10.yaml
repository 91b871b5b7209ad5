extends: regression/linear
description: Least squares at d = 10 with softmax attention, the paper's architecture, under the paper's shifts
cost: 2 minutes on one core

data: {dims: 10, points: 21, batch_size: 32, loss: absolute_error}

model: {layers: 6}

trainer: {max_steps: 3000, val_check_interval: 1000}

evaluate:
  standard:
    solvers: {averaging: null, nearest_neighbours: null}
    shifts: [skewed, subspace, orthant, inputs_third, inputs_thrice, noise]

expect:
  - {metric: error, x: 20, at_most: 0.02, source: the quickstart's bound}
