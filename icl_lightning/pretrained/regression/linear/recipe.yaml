format: 3
description: A small transformer learns least squares in context (d = 5)
cost: half a minute on 2 cores
seed: 0
data:
  class_path: icl_lightning.FunctionTask
  init_args:
    dims: 5
    points: 11
    functions:
      class_path: icl_lightning.LinearFunctions
      init_args: {}
    inputs:
      class_path: icl_lightning.GaussianInputs
      init_args: {}
    queries: null
    noise: 0.0
    input_scale: 1.0
    weight_scale: 1.0
    function_pool: null
    prompt_pool: null
    score_from: 0
    score_every: 1
    loss: squared_error
    batch_size: 64
    curriculum: null
    eval_seed: 0
    validation_examples: 256
model:
  class_path: icl_lightning.Transformer
  init_args:
    layers: 4
    width: 64
    heads: 4
    mixer: softmax
    gated: false
    convolution: null
    mlp_ratio: 2
    gated_mlp: false
    norm: layer
    post_norm: false
    final_norm: true
    bias: false
    dropout: 0.0
    init_std: 0.08
    mask:
      class_path: icl_lightning.CausalMask
      init_args: {}
    positions:
      class_path: icl_lightning.LearnedPositions
      init_args:
        length: null
    tokens: paired
    soft_signs: false
    optimizer:
      class_path: icl_lightning.Muon
      init_args:
        lr: 0.01
        momentum: 0.95
        weight_decay: 0.0
        adam_lr: 0.003
        betas:
        - 0.9
        - 0.99
    schedule:
      class_path: icl_lightning.RateSchedule
      init_args:
        warmup_steps: 50
        decay: linear
        decay_share: 1.0
init_from: null
compile: auto
trainer:
  max_steps: 1100
  gradient_clip_val: 1.0
checkpoints:
  every: 500
  keep_every: 0
  keep_per_decade: 0
evaluate:
  standard:
    examples: 1280
    solvers:
      least_squares:
        class_path: icl_lightning.LeastSquares
        init_args: {}
      averaging:
        class_path: icl_lightning.Averaging
        init_args: {}
      nearest_neighbours:
        class_path: icl_lightning.NearestNeighbours
        init_args:
          neighbours: 3
    data: {}
    model: {}
    shifts: []
    track: []
    split: test
    step: null
    samples: 1
    temperature: 1.0
expect:
- metric: error
  evaluation: standard
  predictor: model
  x: 5
  relative_to: null
  at_least: null
  at_most: 0.16
  source: this project's target
- metric: error
  evaluation: standard
  predictor: model
  x: 10
  relative_to: null
  at_least: null
  at_most: 0.02
  source: this project's target
