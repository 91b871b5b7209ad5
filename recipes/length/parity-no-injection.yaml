extends: length/parity
description: "Ablation: the input enters only before the first loop"
cost: 3 minutes on 2 cores

model: {injection: false}

evaluate: {confidence: null, confidence_per_example: null}

expect:
  - {metric: exact_match, x: 10, at_least: 0, source: measured with a margin}
