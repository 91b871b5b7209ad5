format: 1
model:
  mask: icl_lightning.CausalMask
  convolution: 0
  injection: true
  loops: {extra: 0}
  halting: icl_lightning.OracleHalting

evaluate: {learned: null, confidence: null, confidence_per_example: null}
