extends: regression/linear
description: The quickstart's model under every shift of Garg et al.
cost: 1 minute on 2 cores

evaluate:
  standard: {shifts: all}
