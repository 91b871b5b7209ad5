description: A small transformer learns least squares in context (d = 5)
cost: half a minute on 2 cores
seed: 0

data:
  class_path: icl_lightning.FunctionTask
  init_args:
    dims: 5
    points: 11
    batch_size: 64

model:
  class_path: icl_lightning.Transformer
  init_args:
    layers: 4
    width: 64
    heads: 4
    tokens: paired
    optimizer:
      class_path: icl_lightning.Muon
      init_args: {lr: 0.01, adam_lr: 0.003}

trainer:
  max_steps: 1100
  gradient_clip_val: 1.0

evaluate:
  standard:
    examples: 1280
    solvers:
      least_squares: icl_lightning.LeastSquares
      averaging: icl_lightning.Averaging
      nearest_neighbours: icl_lightning.NearestNeighbours

expect:
  - {metric: error, x: 5, at_most: 0.16, source: this project's target}
  - {metric: error, x: 10, at_most: 0.02, source: this project's target}
