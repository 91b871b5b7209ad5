extends: [length/copy, length/variants/no-convolution]
description: The paper's kind of model, with no convolution and no positions, learns to copy 19 bits, and on most seeds 30
cost: 6 minutes on one core

data: {curriculum: {every: 70}}

model:
  layers: 2
  width: 64
  heads: 16
  # The jitter and the dropout lengthen its reach.
  mixer: {class_path: icl_lightning.SoftmaxAttention, init_args: {log_scaling: true, jitter: 1.3}}
  norm: rms
  gated_mlp: true
  dropout: 0.05
  optimizer: {weight_decay: 0.1}

trainer: {max_steps: 2400}

evaluate:
  standard: {examples: 1024, data: {test_lengths: [10, 19, 30, 40]}}

expect:
  - {metric: exact_match, x: 30, at_least: 0.9, source: "this project's target; published: near 1"}
