# The model of shakespeare.yaml under muP: tune it at a width of 32, and train it at any width.
#   paramreg train shakespeare_mup data.train=input.txt task.width=256
base: shakespeare

# MuP cannot reach into the forward pass, so the task scales attention and has a head of its own.
task: {base_head_size: 8, tied_head: false}

optimizer:
  lr: {type: cosine, start: 1.6e-2, end: 0, warmup: 100}

policies:
  - {tags: norm, set: {weight_decay: 0}}
  # These values and the rate were tuned at the base width, on the first 90% of the text. They
  # replace the task's own, which shrink with depth for the layers that add to the residual stream.
  # The head keeps its 0.02. With more, its output would change most in the narrowest models.
  - {tags: weight, exclude: {tags: head}, init: {type: normal, std: 0.12}}
  - {tags: embedding, init: {type: normal, std: 0.3}}
  - {type: mup, base: {width: 32}, warn: false}
