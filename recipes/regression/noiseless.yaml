extends: regression/linear-attention-d10
description: Trained without noise (d = 10), the model peaks near k = d under loud test noise
cost: 3 minutes on one core

data:
  init_args: {loss: absolute_error}  # With the squared error, some seeds diverge on rare prompts.

model:
  init_args:
    layers: 14
    optimizer:
      init_args: {lr: 0.005}

trainer:
  max_steps: 4000
  val_check_interval: 1000

evaluate:
  standard:
    solvers: {averaging: null, nearest_neighbours: null}
    shifts: [noise]
  loud_noise:
    data: {noise: 2.0}
    solvers: {least_squares: icl_lightning.LeastSquares}

expect:
  - {metric: error, x: 20, at_most: 0.01, source: this project's target}
  - {evaluation: loud_noise, metric: error, x: 10, at_least: 1.5, source: a peak; predicting zero scores 1.4}
  - {evaluation: loud_noise, metric: error, x: 20, at_most: 1, source: and past it}
