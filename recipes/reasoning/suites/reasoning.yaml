# One block that answers at once, and five ways to give it more computation.
recipes: [reasoning/hops, reasoning/pointers, reasoning/products]

variants:
  direct:
    data: {format: next_token}
  deep:
    data: {format: next_token}
    model: {layers: 4}
  looped:
    data: {format: next_token}
    model:
      class_path: icl_lightning.LoopedTransformer
      loops: {class_path: icl_lightning.FixedLoops, init_args: {loops: 4}}
      halting: {class_path: icl_lightning.FixedHalting, init_args: {loops: 4}}
  pauses:
    data: &stages {format: staged, stage_steps: 800}  # The first stage must be long enough to learn the chain.
  chain:
    data: {format: chain}
  latent:
    data: *stages
    model: {class_path: icl_lightning.LatentTransformer}
