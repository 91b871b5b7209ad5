# Two layers that write their answer low digit first, and are told each digit's significance. A recipe adds the task.
seed: 0

model:
  class_path: icl_lightning.Transformer
  init_args:
    layers: 2
    width: 64
    heads: 4
    gated_mlp: true
    tokens: paired  # With the token before it, a position can tell written digits from those of the operands.
    positions: icl_lightning.RelativePlaces
    optimizer:
      class_path: icl_lightning.Muon
      init_args: {lr: 0.01, adam_lr: 0.01, weight_decay: 0.05}
    schedule:
      class_path: icl_lightning.RateSchedule
      init_args: {warmup_steps: 20}

compile: false

trainer:
  max_steps: 2500
  gradient_clip_val: 1.0
  precision: 32-true  # At this width bfloat16 is slower.
