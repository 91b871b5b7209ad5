extends: regression/tree
description: Decision trees of depth 4 at the paper's d = 20, with weights shared over the coordinates
cost: 5 minutes on one core

data:
  init_args: {dims: 20, batch_size: 4}

model:
  class_path: icl_lightning.FeatureTransformer
  init_args:
    layers: 4
    width: 32
    heads: 2
    mixer: softmax
    init_std: 0.15
    soft_signs: true
    # So that an example can attend to the others in its leaf from the start. In short runs neither works alone.
    label_frequencies: 8
    mimetic_init: true
    optimizer:
      class_path: icl_lightning.Muon
      init_args: {lr: 0.01, adam_lr: 0.01}

compile: true

trainer:
  max_steps: 3000
  precision: 32-true

evaluate:
  baselines:
    examples: 512  # Boosting takes most of the time.

expect:
  - {metric: error, x: 100, at_most: 0.12, source: "published: Garg et al. 2022"}
