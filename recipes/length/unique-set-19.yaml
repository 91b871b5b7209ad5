extends: length/unique-set
description: Unique set at the paper's training length, 19 symbols
cost: 16 minutes on one core

data: {length: 19, curriculum: {every: 150}}

trainer: {max_steps: 5200}

evaluate:
  standard:
    data: &lengths {test_lengths: [10, 15, 19, 22, 25, 30]}
  learned: {data: {test_lengths: [10, 19, 22, 25, 30, 40]}}
  confidence: {data: *lengths}
  confidence_per_example: {data: *lengths}

expect:
  - {metric: exact_match, x: 19, at_least: 0.9, source: this project's target}
  - {evaluation: learned, metric: exact_match, x: 30, at_least: 0.9, source: this project's target}
