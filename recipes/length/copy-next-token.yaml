extends: [length/copy, length/variants/next-token]
description: "Baseline: next-token prediction on copy"
cost: 2 minutes on one core

data: {curriculum: {every: 70}}

trainer: {max_steps: 3000}

expect:
  - {metric: exact_match, x: 19, at_least: 0.95, source: a fair baseline has learned its training range}
  - {metric: exact_match, x: 40, at_most: 0.1, source: measured with a margin}
