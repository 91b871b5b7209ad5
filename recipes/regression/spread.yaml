extends: regression/bases/linear-attention
description: A model predicts a mean and a variance on noisy labels (d = 5), and nears the Bayes predictor in both
cost: 1 minute on one core

data: {dims: 5, points: 21, batch_size: 64, noise: 0.5, loss: icl_lightning.GaussianLoss}

model: {layers: 4, width: 32, mixer: delta, mlp_ratio: 2}

trainer: {max_steps: 1500, precision: 32-true}

evaluate:
  standard:
    solvers: {bayes: icl_lightning.LinearBayes, least_squares: null, averaging: null, nearest_neighbours: null}

expect:
  - {metric: coverage, at_least: 0.87, at_most: 0.93, source: this project's target}
  - {metric: nll, x: 5, relative_to: bayes, at_most: 1.1, source: this project's target}
  - {metric: nll, x: 20, relative_to: bayes, at_most: 1.1, source: this project's target}
