format: 2
description: ''
cost: ''
seed: 0
data:
  class_path: icl_lightning.ParityTask
  init_args:
    length: 4
    test_lengths: null
    format: full_output
    pauses: 0
    lengths_per_batch: null
    batch_size: 6
    curriculum: null
    eval_seed: 0
    validation_examples: 4
model:
  class_path: icl_lightning.LoopedTransformer
  init_args:
    prelude: 1
    coda: 1
    loops:
      class_path: icl_lightning.PoissonLoops
      init_args:
        mean: 3
        spread: 0.5
        most: null
    halting:
      class_path: icl_lightning.ConvergenceHalting
      init_args:
        tolerance: 0.01
        watch: answer
        per: null
        cap: 4
        cap_per_position: 1.5
    injection:
      class_path: icl_lightning.JoinedInjection
      init_args:
        start: zero
        noise: 0.0
    carry: null
    gradient_window: 2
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
