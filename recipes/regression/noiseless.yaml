extends: regression/linear-d10
description: Trained without noise (d = 10), the model has the peak of least squares under test noise
cost: 4 minutes on 2 cores

model:
  init_args:
    layers: 14
    optimizer:
      init_args: {lr: 0.005}

trainer:
  max_steps: 4000
  val_check_interval: 1000

evaluate:
  standard:
    solvers: {averaging: null, nearest_neighbours: null}
    shifts: [noise]
