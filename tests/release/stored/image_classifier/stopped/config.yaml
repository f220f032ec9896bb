# Written by paramreg (format 1): the run's config, with overrides, defaults and full paths.
task:
  type: image_classifier
  channels: [2]
  hidden: [6]
  validation: 0.25
  batch_norm: true
  dropout: 0.0
data: {train: /DATA/images.npz}
optimizer:
  type: adamw
  lr: 0.02
  eps: 0.001
  lr_scale: 1.0
  grad_scale: 1.0
  capacity_ratio: 1.0
  min_capacity: 8192
  maximize: false
  betas: [0.9, 0.999]
  amsgrad: false
  weight_decay: 0.01
policies:
- name: [hidden.0.weight]
  set: {capacity_ratio: 0.5, min_capacity: 4}
  optional: false
precision: {params: float32}
train: {batch_size: 8, keep_checkpoints: 1, backend: torch, device: cpu, epochs: 2, eval_every: 2, keep_best: loss,
  accumulation: 1, shuffle: true, drop_last: false, strategy: ddp, timeout: 600.0, workers: 0, tensorboard: false}
seed: 0
