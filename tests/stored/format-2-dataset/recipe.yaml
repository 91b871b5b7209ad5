format: 2
description: ''
cost: ''
seed: 0
data:
  class_path: icl_lightning.DatasetTask
  init_args:
    path: distinct.npz
    inputs: null
    targets: null
    scored: null
    dataset: null
    held_out_share: 0.2
    tokens: null
    classes: null
    causal: true
    batch_size: 6
    curriculum: null
    eval_seed: 0
    validation_examples: 4
model:
  class_path: icl_lightning.Transformer
  init_args:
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
