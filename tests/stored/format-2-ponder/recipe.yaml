format: 2
description: ''
cost: ''
seed: 0
data:
  class_path: icl_lightning.FunctionTask
  init_args:
    dims: 2
    points: 5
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
    batch_size: 6
    curriculum: null
    eval_seed: 0
    validation_examples: 4
model:
  class_path: icl_lightning.LoopedTransformer
  init_args:
    prelude: 0
    coda: 0
    loops:
      class_path: icl_lightning.ProportionalLoops
      init_args:
        per_position: 1.0
    halting:
      class_path: icl_lightning.PonderHalting
      init_args:
        weight: 0.01
        prior: 0.1
        per: null
        cap: null
        cap_per_position: 2.0
    injection: true
    carry: null
    gradient_window: null
    loss_window: 1
    hold: 0
    checkpointing: false
    layers: 1
    width: 8
    heads: 2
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
  max_steps: 6
  precision: 32-true
  accelerator: cpu
  enable_progress_bar: false
checkpoints:
  every: 500
  keep_every: 3
  keep_per_decade: 0
evaluate:
  standard:
    examples: 4
    solvers: {}
    data: {}
    model: {}
    shifts: []
    track: []
    split: test
    step: null
expect: []
