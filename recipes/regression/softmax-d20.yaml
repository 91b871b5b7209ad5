description: Least squares at d = 20 with softmax attention, to the published error
cost: 20 minutes on one core with bfloat16
seed: 0

data:
  class_path: icl_lightning.FunctionTask
  init_args:
    dims: 20
    points: 41
    batch_size: 32
    loss: absolute_error
    curriculum:
      class_path: icl_lightning.RampCurriculum
      init_args: {start: {dims: 3, points: 7}, increment: {dims: 1, points: 2}, every: 200}

model:
  class_path: icl_lightning.Transformer
  init_args:
    layers: 16
    width: 64
    heads: 2
    gated: true
    mlp_ratio: 1
    norm: rms
    final_norm: false
    tokens: paired
    optimizer:
      class_path: icl_lightning.Muon
      init_args: {lr: 0.005}

trainer:
  max_steps: 22000
  gradient_clip_val: 1.0
  val_check_interval: 4000

evaluate:
  standard:
    solvers:
      least_squares: icl_lightning.LeastSquares
    shifts: [skewed, subspace, orthant, inputs_third, inputs_thrice, noise]

expect:
  - {metric: error, x: 40, at_most: 0.0006, source: "published: Garg et al. 2022"}
  - {metric: error, x: 20, at_most: 0.05, source: "this project's target; published: 0.02"}
