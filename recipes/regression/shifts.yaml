extends: regression/linear-d10
description: The model of regression/linear-d10 under every shift of Garg et al.
cost: 1 minute on 2 cores

evaluate:
  standard: {shifts: all}
