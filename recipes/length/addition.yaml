extends: length/bases/looped
description: One looped block learns to add numbers of 19 bits, and adds 100 with no loop count given
cost: 3 minutes on one core

data:
  class_path: icl_lightning.AdditionTask
  init_args:
    length: 19
    batch_size: 32
    lengths_per_batch: 4
    validation_examples: 64
    curriculum:
      class_path: icl_lightning.RampCurriculum
      init_args: {start: {length: 2}, increment: {length: 1}, every: 85}

model:
  width: 64
  gated_mlp: true
  injection: false
  # Attention spreads thinner on longer inputs. The jitter teaches the model not to mind.
  mixer: {class_path: icl_lightning.SoftmaxAttention, init_args: {jitter: 2.5}}

trainer:
  max_steps: 1700  # The curriculum reaches 19 bits at step 1,445. The steps after that cost the most.
  precision: null  # At this width, bfloat16 is faster where the processor has it.

evaluate:
  standard: {data: {test_lengths: [10, 19, 30, 40, 60, 100]}}
  oracle: {data: &lengths {test_lengths: [5, 10, 15, 19, 25, 30]}}
  confidence: {data: *lengths}
  confidence_per_example: {data: *lengths}

expect:
  - {evaluation: oracle, metric: exact_match, x: 19, at_least: 0.9, source: this project's target}
  - {metric: exact_match, x: 40, at_least: 0.9, source: this project's target}
  - {metric: exact_match, x: 100, at_least: 0.9, source: this project's target}
