extends: length/copy-paper
description: "Baseline: Fan et al.'s next-token GPT-2 on copy, with the published settings"
cost: 100,000 steps, for a GPU

data: {format: next_token}

model:
  layers: 40  # 20 unshared copies of the looped block.
  loops: {class_path: icl_lightning.FixedLoops, init_args: {loops: 1}}
  halting: {class_path: icl_lightning.FixedHalting, init_args: {loops: 1}}

evaluate: {confidence: null, confidence_per_example: null}

expect:
  - {metric: exact_match, x: 30, at_most: 0.1, source: "published as a curve near 0: Fan et al. 2024"}
