extends: regression/bases/paper
description: Yang et al.'s one looped layer on linear functions (d = 20), with the published settings
cost: 500,000 steps, for a GPU

data:
  curriculum: {every: 5000}  # Yang et al. grow it more slowly than Garg et al.

model:
  class_path: icl_lightning.LoopedTransformer
  init_args:
    layers: 1
    width: 256
    heads: 8
    mlp_ratio: 4
    bias: true
    init_std: 0.02
    tokens: interleaved
    loops:
      class_path: icl_lightning.RampedLoops
      init_args: {start: 15, end: 30, increment: 2, every: 500}
    gradient_window: 15
    loss_window: 15
    halting:
      class_path: icl_lightning.FixedHalting
      init_args: {loops: 30}
    optimizer:
      class_path: icl_lightning.AdamW
      init_args: {lr: 1e-4}
    schedule:
      class_path: icl_lightning.RateSchedule
      init_args: {warmup_steps: 0, decay: none}

evaluate:
  twice_the_loops:
    model: {halting: {loops: 60}}

expect:
  - {metric: error, x: 40, at_most: 0.0006, source: "published as level with 12 layers: Yang et al. 2024"}
