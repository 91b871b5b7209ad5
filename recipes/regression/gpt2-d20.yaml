extends: regression/bases/paper
description: GPT-2's blocks on the paper's interleaved tokens (d = 20), small enough for a CPU
cost: 18 minutes on one core with bfloat16

data:
  batch_size: 32
  loss: absolute_error
  curriculum: {start: {dims: 3, points: 7}, every: 200}

model:
  layers: 10
  width: 64
  heads: 2
  mlp_ratio: 2
  init_std: 0.08
  optimizer: {class_path: icl_lightning.Muon, init_args: {lr: 0.005}}
  schedule: {warmup_steps: 50, decay: cosine}  # The last digits come at low rates, where a cosine stays longer.

trainer: {max_steps: 14000, val_check_interval: 500, gradient_clip_val: 1.0, precision: null}

evaluate:
  standard: {shifts: [skewed, subspace, orthant, inputs_third, inputs_thrice, noise]}

expect:
  - {metric: error, x: 40, at_most: 0.003, source: "this project's target; published: 0.0006"}
