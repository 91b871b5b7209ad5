# Lutz et al.'s linear transformer and its training. It differs from the paper in these points:
# - Training clamps each layer's state to 100, since one prompt that overflows would make every weight NaN. The paper
#   mentions no clamp. No prediction is clamped.
# - The spread of the first weights is our choice.
# - The bounds are on the median over prompts. The paper plots the median over ten runs of the mean error, which is
#   higher. One prompt that explodes decides a mean, and the paper's own rule explodes on some.
seed: 0

data:
  class_path: icl_lightning.CompletionTask
  init_args: {batch_size: 1024, training_scale: 1.0, max_training_norm: null}

model:
  class_path: icl_lightning.CompletionTransformer
  init_args:
    layers: 4
    init_std: 0.05
    optimizer:
      class_path: icl_lightning.AdamW
      init_args: {lr: 1e-3}
    schedule:
      class_path: icl_lightning.RateSchedule
      init_args: {warmup_steps: 0, decay: none}

trainer:
  max_steps: 20_000
  precision: 32-true  # An error of 0.001 is near bfloat16's rounding.
  gradient_clip_val: 0.1

evaluate:
  standard:
    solvers:
      direct: {class_path: icl_lightning.CompletionSolver, init_args: {method: direct}}
  many_prompts: {examples: 25_600}  # Enough to count the explosions.
