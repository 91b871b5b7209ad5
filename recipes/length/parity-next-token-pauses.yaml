extends: length/parity-next-token
description: "Baseline: next-token prediction after 10 pauses"
cost: 2 minutes on one core

data: {pauses: 10, batch_size: 32, curriculum: {every: 120}}

trainer: {max_steps: 4400}

expect:
  - {metric: exact_match, x: 20, at_least: 0.95, source: a fair baseline has learned its training range}
  - {metric: exact_match, x: 40, at_most: 0.6, source: measured with a margin}
