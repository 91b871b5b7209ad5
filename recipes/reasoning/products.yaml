extends: reasoning/bases/block
description: One block multiplies 8 elements of the group S3, by writing down the running products
cost: 25 seconds on one core

data:
  class_path: icl_lightning.ProductsTask
  init_args: {group: S3, slots: 8, length: 8, format: chain, batch_size: 32, lengths_per_batch: 4}

expect:
  - {metric: answer, x: 8, at_least: 0.95, source: this project's target}
