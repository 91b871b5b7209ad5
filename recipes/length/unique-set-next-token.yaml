extends: [length/unique-set, length/variants/next-token]
description: "Baseline: next-token prediction on unique set"
cost: 4 minutes on one core

data: {curriculum: {every: 400}}

trainer: {max_steps: 8000}

expect:
  - {metric: exact_match, x: 10, at_least: 0.95, source: a fair baseline has learned its training range}
  - {metric: exact_match, x: 20, at_most: 0.2, source: measured with a margin}
