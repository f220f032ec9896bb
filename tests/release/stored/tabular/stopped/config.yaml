# Written by paramreg (format 1): the run's config, with overrides, defaults and full paths.
task:
  type: tabular
  target: sold
  numeric: [size]
  categorical: [town]
  crosses:
  - [size, town]
  cross_rows: 32
  buckets: 4
  embedding: 2
  hidden: [4]
  validation: 0.25
  min_count: 3
  match_case: false
  dropout: 0.0
data: {train: /DATA/table.csv}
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
- name: [wide.*]
  optimizer: {type: ftrl, lr: 0.1, beta: 0.01, lr_scale: 1.0, grad_scale: 1.0, capacity_ratio: 1.0, min_capacity: 8192,
    l1: 0.0, l2: 0.0}
  optional: false
- name: [deep.embedding.*]
  optimizer: {type: row_wise_adagrad, lr: 0.1, eps: 0.001, lr_scale: 1.0, grad_scale: 1.0, capacity_ratio: 1.0,
    min_capacity: 8192, weight_decay: 0.0, decoupled_weight_decay: false}
  optional: false
precision: {params: float32}
train: {batch_size: 8, keep_checkpoints: 1, backend: torch, device: cpu, steps: 7, accumulation: 1, shuffle: true,
  drop_last: false, strategy: ddp, timeout: 600.0, workers: 0, tensorboard: false}
seed: 0
