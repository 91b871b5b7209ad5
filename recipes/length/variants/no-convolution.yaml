# The paper's kind of model: plain attention, no convolution, no positions, input injection, and the oracle.
# Lay it over a task's recipe.
model:
  mixer: softmax
  mask: icl_lightning.CausalMask
  convolution: 0
  injection: true
  loops: {extra: 0}
  halting: icl_lightning.OracleHalting

evaluate: {oracle: null, confidence: null, confidence_per_example: null}

expect: []  # The task's bounds are for its own model.
