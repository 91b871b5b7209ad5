extends: completion/bases/paper
description: Lutz et al.'s linear transformer on matrix completion, with the published settings
cost: 11 minutes on one core

evaluate:
  standard:
    solvers:
      eagle_4_steps: {class_path: icl_lightning.CompletionSolver, init_args: {max_iterations: 4}}
