format: 2
description: ''
cost: ''
seed: 0
data:
  class_path: icl_lightning.AdditionTask
  init_args:
    length: 3
    test_lengths:
    - 3
    - 5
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
    prelude: 0
    coda: 0
    loops:
      class_path: icl_lightning.TaskLoops
      init_args:
        extra: 0
        astray: 0.0
    halting:
      class_path: icl_lightning.LearnedHalting
      init_args:
        weight: 0.3
        per: null
        cap: 7
        cap_per_position: 2.0
    injection: false
    carry: null
    gradient_window: null
    loss_window: 1
    hold: 1
    checkpointing: false
    layers: 1
    width: 8
    heads: 2
    mixer:
      class_path: icl_lightning.SoftmaxAttention
      init_args:
        log_scaling: true
        qk_norm: false
        jitter: 2.5
    gated: false
    convolution: 2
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
