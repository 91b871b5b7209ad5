description: Least squares at d = 10 with softmax attention, the paper's architecture, under the paper's shifts
seed: 0

data:
  class_path: icl_lightning.FunctionTask
  init_args: {dims: 10, points: 21, batch_size: 32, loss: absolute_error}

model:
  class_path: icl_lightning.Transformer
  init_args:
    layers: 6
    width: 64
    heads: 4
    tokens: paired
    optimizer:
      class_path: icl_lightning.Muon
      init_args: {lr: 0.01, adam_lr: 0.003}

trainer:
  max_steps: 3000
  gradient_clip_val: 1.0
  val_check_interval: 1000

evaluate:
  standard:
    solvers:
      least_squares: icl_lightning.LeastSquares
    shifts: [skewed, subspace, orthant, inputs_third, inputs_thrice, noise]

expect:
  - {metric: error, x: 20, at_most: 0.02, source: the quickstart's bound}
