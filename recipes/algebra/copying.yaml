description: On the paper's five tokens a fact, two layers learn to copy, and one head of the second carries the answer
cost: 1 minute on one core
seed: 0

data:
  class_path: icl_lightning.AlgebraTask
  init_args:
    facts: 24
    format: tokens
    batch_size: 16
    validation_examples: 128
    # In a whole table, neither x nor y alone says anything about the answer, so half a circuit earns nothing.
    # Among a few repeated facts either does, and the circuit can form in steps.
    # It ends at 33 cells. On whole tables other skills grow, and overrule the head in some runs.
    curriculum:
      class_path: icl_lightning.RampCurriculum
      init_args: {start: {cells: 4}, increment: {cells: 1}, every: 50}

model:
  class_path: icl_lightning.Transformer
  init_args:
    layers: 2
    width: 96
    heads: 2  # Of four narrower heads, two often share the copying.
    norm: rms
    tokens: plain
    positions: icl_lightning.RotaryPositions
    optimizer:
      class_path: icl_lightning.Muon
      init_args: {lr: 0.01, adam_lr: 0.005, weight_decay: 0.02}

compile: false

trainer:
  max_steps: 1500
  gradient_clip_val: 1.0
  val_check_interval: 500

evaluate:
  copy: {data: {distribution: copy}, track: [accuracy]}
  commute: {data: {distribution: commute}, track: [accuracy]}

expect:
  - {evaluation: copy, metric: accuracy, x: 24, at_least: 0.97, source: "this project's target; published: 1.00"}
  - {evaluation: commute, metric: accuracy, x: 24, at_least: 0.9, source: "this project's target; published: 0.99"}
