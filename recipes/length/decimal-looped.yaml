extends: length/addition
description: Told no significance, one looped block learns to add decimal numbers of 8 digits
cost: 3 minutes on one core

data:
  base: 10
  length: 8
  curriculum: {every: 500}  # The sums of 100 pairs of digits take far longer to learn than those of 4.

model: {width: 96}

trainer: {max_steps: 5000}

evaluate:
  standard: {examples: 512, data: {test_lengths: [8, 12, 16, 24]}}
  oracle: null
  confidence: null
  confidence_per_example: null

expect:
  - {metric: exact_match, x: 8, at_least: 0.95, source: this project's target}
