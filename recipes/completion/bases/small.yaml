# A few layers of linear attention that learn to complete a matrix in a minute or two.
seed: 0

data:
  class_path: icl_lightning.CompletionTask
  init_args:
    batch_size: 128
    # The layers diverge past the largest norm of training. Unscaled, 3 prompts in 100,000 pass 90.
    training_scale: 1.7
    max_training_norm: 96

model:
  class_path: icl_lightning.CompletionTransformer
  init_args:
    layers: 4
    init_std: 0.02
    optimizer:
      class_path: icl_lightning.Muon
      init_args: {lr: 0.003}

trainer:
  max_steps: 5000
  gradient_clip_val: 0.01  # Some training prompts blow up, and their loss is large. Watch the validation loss.
  precision: 32-true

evaluate:
  standard:
    solvers:
      direct: {class_path: icl_lightning.CompletionSolver, init_args: {method: direct}}
