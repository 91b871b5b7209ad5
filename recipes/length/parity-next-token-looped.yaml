extends: length/parity-next-token
description: "Baseline: next-token prediction with 10 loops of one block"
cost: 2 minutes on one core

data: {batch_size: 32, curriculum: {every: 80}}

model: {layers: 1, loops: {loops: 10}, halting: {loops: 10}}

trainer: {max_steps: 2800}

expect:
  - {metric: exact_match, x: 20, at_least: 0.95, source: a fair baseline has learned its training range}
  - {metric: exact_match, x: 40, at_most: 0.9, source: measured with a margin}
