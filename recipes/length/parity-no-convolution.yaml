extends: length/parity
description: "Ablation: no convolution and no positions, as in the paper"
cost: 3 minutes on 2 cores

model: {convolution: 0}

evaluate: {confidence: null, confidence_per_example: null}

expect:
  - {metric: exact_match, x: 40, at_most: 0.7, source: measured with a margin}
