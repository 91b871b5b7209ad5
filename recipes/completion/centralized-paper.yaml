# completion/bases/paper lists where this differs from the paper.
extends: completion/bases/paper
description: Lutz et al.'s linear transformer on matrix completion, with the published settings
cost: 11 minutes on one core

evaluate:
  standard:
    solvers:
      eagle_4_steps: {class_path: icl_lightning.CompletionSolver, init_args: {max_iterations: 4}}

expect:
  - {evaluation: many_prompts, metric: median_error, at_most: 0.001, source: "published, roughly: Lutz et al. 2025"}
  - {evaluation: many_prompts, metric: exploded, at_most: 0.001, source: this project's target}
