extends: completion/bases/small
description: Five layers of linear attention learn to complete a matrix, and their weights spell out EAGLE
cost: 1 minute on one core

model: {layers: 5}  # With a safe margin, the paper's four stay above its error.

evaluate:
  standard:
    solvers:
      eagle_5_steps: {class_path: icl_lightning.CompletionSolver, init_args: {max_iterations: 5}}

expect:
  - {metric: error, at_most: 0.001, source: "published, roughly: Lutz et al. 2025"}
