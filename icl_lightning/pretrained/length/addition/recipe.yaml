format: 3
description: One looped block learns to add numbers of 19 bits, and adds 100 with no loop count given
cost: 3 minutes on one core
seed: 0
data:
  class_path: icl_lightning.AdditionTask
  init_args:
    base: 2
    order: high_first
    unequal: false
    long_carries: 0.0
    length: 19
    test_lengths: null
    format: full_output
    stage_steps: null
    pauses: 0
    lengths_per_batch: 4
    batch_size: 32
    curriculum:
      class_path: icl_lightning.RampCurriculum
      init_args:
        start:
          length: 2
        increment:
          length: 1
        every: 85
    eval_seed: 0
    validation_examples: 64
model:
  class_path: icl_lightning.LoopedTransformer
  init_args:
    prelude: 0
    coda: 0
    layers: 1
    width: 64
    heads: 4
    mixer:
      class_path: icl_lightning.SoftmaxAttention
      init_args:
        log_scaling: false
        qk_norm: false
        jitter: 2.5
    gated: false
    convolution: 2
    mlp_ratio: 2
    gated_mlp: true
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
        cap: null
        cap_per_position: null
    injection: false
    carry: null
    gradient_window: null
    loss_window: 1
    hold: 0
    checkpointing: false
    soft_signs: false
    optimizer:
      class_path: icl_lightning.Muon
      init_args:
        lr: 0.01
        momentum: 0.95
        weight_decay: 0.1
        adam_lr: 0.005
        betas:
        - 0.9
        - 0.99
    schedule:
      class_path: icl_lightning.RateSchedule
      init_args:
        warmup_steps: 20
        decay: linear
        decay_share: 1.0
init_from: null
compile: false
trainer:
  gradient_clip_val: 1.0
  precision: null
  max_steps: 1700
checkpoints:
  every: 500
  keep_every: 0
  keep_per_decade: 0
evaluate:
  standard:
    examples: 768
    solvers: {}
    data:
      test_lengths:
      - 10
      - 19
      - 30
      - 40
      - 60
      - 100
    model: {}
    shifts: []
    track: []
    split: test
    step: null
    samples: 1
    temperature: 1.0
  oracle:
    examples: 1536
    solvers: {}
    data:
      test_lengths:
      - 5
      - 10
      - 15
      - 19
      - 25
      - 30
    model:
      halting: icl_lightning.OracleHalting
    shifts: []
    track: []
    split: test
    step: null
    samples: 1
    temperature: 1.0
  confidence:
    examples: 768
    solvers: {}
    data:
      test_lengths:
      - 5
      - 10
      - 15
      - 19
      - 25
      - 30
    model:
      halting: icl_lightning.ConfidenceHalting
    shifts: []
    track: []
    split: test
    step: null
    samples: 1
    temperature: 1.0
  confidence_per_example:
    examples: 768
    solvers: {}
    data:
      test_lengths:
      - 5
      - 10
      - 15
      - 19
      - 25
      - 30
    model:
      halting:
        class_path: icl_lightning.ConfidenceHalting
        init_args:
          per: example
    shifts: []
    track: []
    split: test
    step: null
    samples: 1
    temperature: 1.0
expect:
- metric: exact_match
  evaluation: oracle
  predictor: model
  x: 19
  relative_to: null
  at_least: 0.9
  at_most: null
  source: this project's target
- metric: exact_match
  evaluation: standard
  predictor: model
  x: 40
  relative_to: null
  at_least: 0.9
  at_most: null
  source: this project's target
- metric: exact_match
  evaluation: standard
  predictor: model
  x: 100
  relative_to: null
  at_least: 0.9
  at_most: null
  source: this project's target
