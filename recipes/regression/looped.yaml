extends: regression/linear
description: One looped layer does the quickstart's job with under a quarter of its parameters
cost: 1 minute on 2 cores

data: {loss: absolute_error}  # It minds small errors, which further loops would enlarge.

model:
  class_path: icl_lightning.LoopedTransformer
  init_args:
    layers: 1
    width: 60
    heads: 4
    positions: icl_lightning.NoPositions
    loops:
      class_path: icl_lightning.RandomLoops
      init_args: {least: 6, most: 10}
    loss_window: 4
    halting:
      class_path: icl_lightning.FixedHalting
      init_args: {loops: 10}

evaluate:
  twice_the_loops:
    model: {halting: {loops: 20}}

expect:
  - {metric: error, x: 5, at_most: 0.16, source: the quickstart's bound}
  - {metric: error, x: 10, at_most: 0.02, source: the quickstart's bound}
  - {evaluation: twice_the_loops, metric: error, x: 10, at_most: 0.02, source: the quickstart's bound}
