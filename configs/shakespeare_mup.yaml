# The model of shakespeare.yaml under muP: tune it at a width of 32, and train it at any width.
#   paramreg train shakespeare_mup data.train=input.txt task.width=256
base: shakespeare

# MuP cannot reach into the forward pass, so the task scales attention and has a head of its own.
task: {base_head_size: 8, tied_head: false}

optimizer:
  lr: {type: cosine, start: 1.6e-2, end: 0, warmup: 100}

policies:
  - {tags: norm, set: {weight_decay: 0}}
  # The task's own 0.02 is too small for the base width. MuP scales these values from there.
  # The head stays small, because its initial weights matter less the wider the model is.
  - {tags: weight, exclude: {tags: head}, init: {type: normal, std: 0.12}}
  - {tags: embedding, init: {type: normal, std: 0.3}}
  - {type: mup, base: {width: 32}, warn: false}
