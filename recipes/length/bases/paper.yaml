# Fan et al.'s looped GPT-2 and its training. A recipe adds the task, the block's size and the test lengths.
# It differs from the authors' code in these points:
# - Addition loops n + 1 times, which its program needs, and theirs n times.
# - One closing # is scored. They score two or more, and in training the batch's padding too.
# - Weight decay acts on the blocks' matrices alone, and there is no weight average, which they have as an option.
# - Their confidence rule searches up to 20 or 30 loops past the true count. Ours is not told that count.
seed: 0

model:
  class_path: icl_lightning.LoopedTransformer
  init_args:
    width: 256
    mlp_ratio: 4
    bias: true
    init_std: 0.02
    tokens: plain
    positions: icl_lightning.NoPositions
    loops: icl_lightning.TaskLoops
    halting: icl_lightning.OracleHalting
    optimizer:
      class_path: icl_lightning.AdamW
      init_args: {lr: 1e-4, weight_decay: 0.01}
    schedule:
      class_path: icl_lightning.RateSchedule
      init_args: {warmup_steps: 0, decay: cosine}  # Each recipe's decay_share starts it where the curriculum ends.

trainer:
  max_steps: 100_000
  gradient_clip_val: 1.0
  val_check_interval: 2000
  precision: 32-true  # As published.

evaluate:
  standard: {examples: 19_200}  # 6,400 for each of three test lengths.
  confidence:
    examples: 19_200
    model: {halting: icl_lightning.ConfidenceHalting}
  confidence_per_example:
    examples: 19_200
    model:
      halting: {class_path: icl_lightning.ConfidenceHalting, init_args: {per: example}}
