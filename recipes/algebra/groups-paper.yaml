# It differs from the authors' code in these points:
# - Weight decay acts on the blocks' matrices alone.
# - The identity mechanism solves 29% of their `cancel` queries, and none of ours, so ours are harder.
# - Their semigroup is the group Q8, and ours are not groups. No bound is on those.
extends: algebra/bases/skills
description: Todd et al.'s transformer on five tokens a fact, with the published settings
cost: 8 exaFLOP, for GPUs (not run)

data:
  init_args:
    facts: 200
    format: tokens
    mixture: null
    never_identity: 0
    batch_size: 128

model:
  class_path: icl_lightning.Transformer
  init_args:
    layers: 4
    width: 1024
    heads: 8
    mlp_ratio: 4
    norm: layer
    init_std: 0.02
    tokens: plain
    positions: icl_lightning.RotaryPositions
    optimizer:
      class_path: icl_lightning.AdamW
      init_args: {lr: 1e-5, weight_decay: 0.01}
    schedule:
      class_path: icl_lightning.RateSchedule
      init_args: {warmup_steps: 1000, decay: cosine}

trainer:
  max_steps: 200_000
  precision: bf16-mixed  # Our choice, for speed: the bounds are on accuracies.
  gradient_clip_val: null
  val_check_interval: 2000

checkpoints:
  every: 2000

evaluate:
  standard: {track: [structure]}
  cancel: {data: {facts: 50}}  # As the authors score it.

expect:
  - {evaluation: copy, metric: accuracy, x: 200, at_least: 0.995, source: "published: Todd et al. 2025"}
  - {evaluation: commute, metric: accuracy, x: 200, at_least: 0.985, source: "published: Todd et al. 2025"}
  - {evaluation: identity, metric: accuracy, x: 200, at_least: 0.995, source: "published: Todd et al. 2025"}
  - {evaluation: cancel, metric: accuracy, x: 50, at_least: 0.965, source: "published: Todd et al. 2025"}
  - {evaluation: associate_paper, metric: accuracy, x: 50, at_least: 0.595, source: "published: Todd et al. 2025"}
