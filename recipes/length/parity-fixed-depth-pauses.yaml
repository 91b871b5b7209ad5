extends: length/parity-next-token-pauses
description: "Baseline: the whole answer at once after 10 pauses, without a loop"
cost: 3 minutes on one core

data: {format: full_output, curriculum: {every: 180}}

trainer: {max_steps: 6500}

expect:
  - {metric: exact_match, x: 20, at_least: 0.95, source: a fair baseline has learned its training range}
  - {metric: exact_match, x: 40, at_most: 0.6, source: measured with a margin}
