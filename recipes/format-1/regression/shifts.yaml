extends: regression/linear
description: The quickstart's model under every shift of Garg et al.
trainer: {max_steps: 1500}
evaluate: {standard: {shifts: all}}
