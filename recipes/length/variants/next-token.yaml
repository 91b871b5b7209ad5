# The baseline that predicts the next token, with four unshared blocks. Lay it over a task's recipe.
data: {format: next_token}

model:
  layers: 4
  mask: icl_lightning.CausalMask
  loops: {class_path: icl_lightning.FixedLoops, init_args: {loops: 1}}
  halting: {class_path: icl_lightning.FixedHalting, init_args: {loops: 1}}
  optimizer: {lr: 0.003, weight_decay: 0}

evaluate: {oracle: null, confidence: null, confidence_per_example: null}

expect: []  # The task's bounds are for its own model.
