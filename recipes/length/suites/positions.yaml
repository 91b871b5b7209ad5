# Every position method, in one model and on the same sums. The longest test row has 27 tokens, and places up to 9.
recipes: [length/short-addition]

variants:
  none:
    model: {positions: icl_lightning.NoPositions}
  rotary:
  abacus:
    model:
      positions: {class_path: icl_lightning.AbacusPositions, init_args: {length: 10}}
  coupled:
    model:
      positions: {class_path: icl_lightning.CoupledPositions, init_args: {length: 10}}
  relative:
    model: {positions: icl_lightning.RelativePlaces}
  alibi:
    model: {positions: icl_lightning.ALiBiPositions}
  t5:
    model: {positions: icl_lightning.T5Positions}
  fire:
    model:
      positions: {class_path: icl_lightning.FIREPositions, init_args: {threshold: 16}}
  randomized:
    model:
      positions:
        class_path: icl_lightning.RandomizedPositions
        init_args: {length: 64, tokens: 27}
