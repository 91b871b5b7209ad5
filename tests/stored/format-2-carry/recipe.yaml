format: 2
description: ''
cost: ''
seed: 0
data:
  class_path: icl_lightning.MazeTask
  init_args:
    size: 4
    test_size: null
    pool: 16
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
      class_path: icl_lightning.FixedLoops
      init_args:
        loops: 2
    halting:
      class_path: icl_lightning.CorrectnessHalting
      init_args:
        weight: 0.5
        threshold: 0.5
        per: null
        cap: 4
        cap_per_position: 2.0
    injection:
      class_path: icl_lightning.NestedInjection
      init_args:
        inner: 2
        start: learned
        noise: 0.0
    carry:
      class_path: icl_lightning.Carry
      init_args:
        steps: 2
        exploration: 0.0
    gradient_window: null
    loss_window: 1
    hold: 0
    checkpointing: false
    layers: 1
    width: 8
    heads: 4
    mixer: softmax
    gated: false
    convolution: null
    mlp_ratio: 2
    gated_mlp: false
    norm: layer
    post_norm: true
    final_norm: true
    bias: false
    dropout: 0.0
    init_std: 0.08
    mask:
      class_path: icl_lightning.GridMask
      init_args: {}
    positions:
      class_path: icl_lightning.NoPositions
      init_args: {}
    tokens: plain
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
