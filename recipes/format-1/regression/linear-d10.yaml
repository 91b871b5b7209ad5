extends: regression/bases/delta-rule
description: Least squares at d = 10 with the delta rule, which holds under the paper's shifts

data: {dims: 10, points: 21, batch_size: 32}

model: {layers: 6, width: 48}

trainer: {max_steps: 1500}

expect:
  - {metric: error, x: 20, at_most: 0.005, source: this project's target}
  - {evaluation: skewed, metric: error, x: 20, at_most: 0.05, source: this project's target}
  - {evaluation: subspace, metric: error, x: 20, at_most: 0.005, source: this project's target}
  - {evaluation: orthant, metric: error, x: 20, at_most: 0.05, source: this project's target}
  - {evaluation: inputs_third, metric: error, x: 20, at_most: 0.05, source: this project's target}
  - {evaluation: inputs_thrice, metric: error, x: 20, at_most: 0.05, source: this project's target}
