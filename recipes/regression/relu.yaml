extends: regression/linear-attention-d10
description: Two-layer ReLU networks (d = 20), beside a network trained on each prompt
cost: 5 minutes on one core

data:
  init_args: {dims: 20, points: 101, batch_size: 8, functions: icl_lightning.ReluNetworks}

model:
  init_args:
    layers: 6
    width: 64
    mixer: softmax  # Linear attention and the delta rule learn little more than the function's linear part.
    mlp_ratio: 1
    gated_mlp: true
    positions: icl_lightning.NoPositions
    optimizer:
      init_args: {lr: 0.01, adam_lr: 0.002}

trainer:
  max_steps: 5000
  val_check_interval: 1000

evaluate:
  standard:
    solvers: {averaging: null}
  baselines:
    examples: 640
    data: {score_from: 50, score_every: 50}
    solvers: {trained_network: icl_lightning.TrainedNetwork}
  linear:
    data: {functions: icl_lightning.LinearFunctions}
    solvers: {least_squares: icl_lightning.LeastSquares}

expect:
  - {evaluation: baselines, metric: error, x: 100, relative_to: trained_network, at_most: 1.25, source: this project's target}
  - {evaluation: linear, metric: error, x: 100, at_most: 0.1, source: it learns linear prompts too}
  - {evaluation: linear, metric: error, x: 15, relative_to: least_squares, at_least: 1, source: but more slowly}
