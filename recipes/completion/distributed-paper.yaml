# completion/bases/paper lists where this differs from the paper.
extends: completion/bases/paper
description: Lutz et al.'s linear transformer with three machines, and the published settings
cost: 1 hour on one core (estimated)

model: {machines: 3, shared_heads: true}

expect:
  - {evaluation: many_prompts, metric: median_error, at_most: 0.01, source: "published as 10 to 50 times below predicting zero: Lutz et al. 2025"}
  - {evaluation: many_prompts, metric: exploded, at_most: 0.001, source: this project's target}
