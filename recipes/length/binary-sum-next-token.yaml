extends: [length/binary-sum, length/variants/next-token]
description: "Baseline: next-token prediction on binary sum"
cost: 5 minutes on one core

# As for parity, it needs many rows of the full length.
data: {vary_density: false, batch_size: 64, curriculum: {every: 70}}

model: {gated_mlp: false, injection: true, optimizer: {lr: 0.006}}

trainer: {max_steps: 9000}

evaluate:
  standard: {examples: 1536, data: {test_lengths: [10, 15, 19, 24, 30, 40]}}

expect:
  - {metric: exact_match, x: 19, at_least: 0.95, source: a fair baseline has learned its training range}
  - {metric: exact_match, x: 40, at_most: 0.1, source: always giving the commonest answer scores 0.125}
