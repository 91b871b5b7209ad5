extends: length/parity
description: "Ablation: the input enters only before the first loop"
cost: 3 minutes on 2 cores

model: {injection: false}

evaluate: {confidence: null, confidence_per_example: null}

expect:
  - {metric: exact_match, x: 10, at_least: 0.7, source: measured with a margin}
  - {metric: exact_match, x: 40, at_most: 0.7, source: measured with a margin}
