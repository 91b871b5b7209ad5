extends: algebra/state-card
description: One layer of DeltaProduct tracks S3 to four times its training length, on most seeds
cost: 20 seconds on one core

model: {mixer: deltaproduct}

expect:
  - {metric: accuracy, x: 64, at_least: 0.95, source: "published as solved: Siems et al. 2025"}
