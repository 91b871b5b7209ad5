extends: length/parity-no-convolution
description: "Ablation: in the paper's kind of model, the input enters only before the first loop"
model: {injection: false}
