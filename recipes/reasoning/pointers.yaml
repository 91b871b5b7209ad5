extends: reasoning/bases/block
description: One block follows 8 pointers around a shuffled cycle of 12 nodes, by writing down each node
cost: 70 seconds on one core

data:
  class_path: icl_lightning.PointersTask
  init_args:
    nodes: 12
    length: 8
    format: chain
    batch_size: 32
    lengths_per_batch: 4
    # Without this, a model that writes no chain does not learn even one hop.
    curriculum:
      class_path: icl_lightning.RampCurriculum
      init_args: {start: {length: 1}, increment: {length: 1}, every: 300}

expect:
  - {metric: answer, x: 8, at_least: 0.95, source: this project's target}
