extends: length/parity-next-token
description: "Baseline: the whole answer at once, without a loop"
cost: 4 minutes on one core

data: {format: full_output}

expect:
  - {metric: exact_match, x: 20, at_least: 0.95, source: a fair baseline has learned its training range}
  - {metric: exact_match, x: 40, at_most: 0.7, source: measured with a margin}
