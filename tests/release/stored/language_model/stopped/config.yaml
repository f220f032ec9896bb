# Written by paramreg (format 1): the run's config, with overrides, defaults and full paths.
task: {type: language_model, layers: 1, heads: 2, width: 8, context: 8, sample_length: 0, dropout: 0.0,
  validation: 0.1}
data: {train: /DATA/text.txt}
optimizer:
  type: sgd
  lr: {type: cosine, start: 0.3, end: 0.1, warmup: 0}
  momentum: 0.9
  lr_scale: 1.0
  grad_scale: 1.0
  capacity_ratio: 1.0
  min_capacity: 8192
  weight_decay: 0.0
  maximize: false
  dampening: 0.0
  nesterov: false
precision:
  params: bfloat16
  keep_float32:
    tags: [norm]
train: {batch_size: 8, keep_checkpoints: 1, backend: torch, device: cpu, steps: 6, max_grad_norm: 1.0,
  accumulation: 1, shuffle: true, drop_last: false, strategy: ddp, timeout: 600.0, workers: 0, tensorboard: false}
seed: 0
