# TRM in its form with attention. Give it Sudoku-Extreme's files, of which it samples 1,000 puzzles to train on:
#     --data.train_puzzles=train.csv --data.test_puzzles=test.csv
# It has not been trained in full. It differs from TRM's code in these points:
#
#                       TRM                                    Here
# Training puzzles      Any 1,000                              None that has the solution of a test puzzle
# Loss                  Stablemax                              Softmax
# Optimiser             AdamATan2                              AdamW
# Weight decay          On every weight                        On the blocks' matrices alone
# Further tokens        16, before the cells                   None
# Stop head             Reads the first of those tokens,       Reads both states of every cell,
#                       starts at "go on",                     starts at random,
#                       and has a loss after the last loop     and has a loss after each of the three
# MLP and norms         SiLU gates, norms without a gain       GELU gates, norms with one
# Read-in and read-out  No biases, 11 tokens and classes       Biases, 10 tokens and 9 classes
# Embeddings            Start at 0.044, and count 22.6 times   Start at 0.18, and count 5.5 times: both give 1
# First spread of       Attention's output 0.044, the MLP's    0.022, 0.022 and 0.026
#                       0.026, the read-out 0.044
# Precision             bfloat16, the state too                Mixed, where the device is fast in bfloat16
description: TRM's network and training (Jolicoeur-Martineau, 2025), for Sudoku-Extreme
cost: over a day on one GPU, as published
seed: 0

data:
  class_path: icl_lightning.SudokuTask
  init_args: {batch_size: 768, train_sample: 1000}

model:
  class_path: icl_lightning.LoopedTransformer
  init_args:
    layers: 2
    width: 512
    heads: 8
    mlp_ratio: 3
    gated_mlp: true
    norm: rms
    post_norm: true
    final_norm: false
    init_std: 0.044
    tokens: plain
    mask: icl_lightning.FullMask
    positions: icl_lightning.RotaryPositions
    injection: {class_path: icl_lightning.TRMInjection, init_args: {inner: 6, input_scale: 5.5}}
    loops: {class_path: icl_lightning.FixedLoops, init_args: {loops: 3}}
    gradient_window: 1
    carry: {class_path: icl_lightning.Carry, init_args: {steps: 16, exploration: 0.1}}
    halting: {class_path: icl_lightning.CorrectnessHalting, init_args: {cap: 48}}
    optimizer:
      class_path: icl_lightning.AdamW
      init_args: {lr: 1e-4, betas: [0.9, 0.95], weight_decay: 1.0}
    schedule: {warmup_steps: 2000, decay: none}

trainer:
  max_steps: 65_000
  val_check_interval: 5000
  callbacks:
    - {class_path: lightning.pytorch.callbacks.EMAWeightAveraging, init_args: {decay: 0.999}}

evaluate:
  standard: {examples: 10_000}
  all_loops:  # As published: sixteen steps of three loops, whatever the stop head says.
    examples: 10_000
    model:
      halting: {class_path: icl_lightning.FixedHalting, init_args: {loops: 48}}

expect:
  - {evaluation: all_loops, metric: exact_match, at_least: 0.747, source: published for Sudoku-Extreme}
