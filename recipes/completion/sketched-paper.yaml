extends: completion/bases/paper
description: Lutz et al.'s linear transformer with a sketch of rank 5, and the published settings
cost: 12 minutes on one core

model: {sketch: 5}
