extends: length/addition
description: The adder, trained on only 6 bits, which its next-token baseline can learn too
cost: 1 minute on one core

data: {length: 6, curriculum: {every: 100}}

trainer: {max_steps: 1500}

evaluate:
  standard:
    examples: 768
    data: &lengths {test_lengths: [6, 9, 12]}
  learned: {data: *lengths}
  confidence: null
  confidence_per_example: null

expect:
  - {metric: exact_match, x: 6, at_least: 0.95, source: this project's target}
