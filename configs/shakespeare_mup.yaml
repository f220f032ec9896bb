# The model of shakespeare.yaml under muP: tune it at a width of 32, and train it at any width.
#   paramreg train shakespeare_mup data.train=input.txt task.width=256
base: shakespeare

# MuP cannot reach into the forward pass, so the task scales attention and has a head of its own.
task: {base_head_size: 8, tied_head: false}

optimizer:
  lr: {type: cosine, start: 8e-3, end: 0, warmup: 100}

policies:
  - {tags: norm, set: {weight_decay: 0}}
  - {type: mup, base: {width: 32}, warn: false}
