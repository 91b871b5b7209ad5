extends: [length/copy, length/variants/no-convolution]
description: The paper's kind of model, with no convolution and no positions, learns to copy 19 bits, and at 30 only some
cost: 5 minutes on one core

data: {curriculum: {every: 70}}

model:
  layers: 2
  width: 32
  heads: 8
  norm: rms
  gated_mlp: true
  optimizer: {weight_decay: 0.2}  # Without the decay, it fails from 25 bits.

trainer: {max_steps: 2400}

evaluate:
  standard: {examples: 1024, data: {test_lengths: [10, 19, 30, 40]}}

expect:
  - {metric: exact_match, x: 19, at_least: 0.9, source: "this project's target; published: it reaches 30"}
