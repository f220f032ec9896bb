# Written by paramreg (format 2): the run's config, with overrides, defaults and full paths.
task: {type: language_model, layers: 1, heads: 2, width: 32, context: 8, sample_length: 0, dropout: 0.0,
  validation: 0.1}
data: {train: /DATA/text.txt}
optimizer:
  type: adamw
  lr: 0.01
  eps: 0.001
  state_bits: 8
  lr_scale: 1.0
  grad_scale: 1.0
  capacity_ratio: 1.0
  min_capacity: 8192
  master: float32
  maximize: false
  betas: [0.9, 0.999]
  amsgrad: false
  weight_decay: 0.01
precision: {grads: float32}
train: {steps: 6, batch_size: 8, checkpoint_every: 3, keep_checkpoints: 2, strategy: fsdp, backend: torch,
  device: cpu, accumulation: 1, shuffle: true, shuffle_buffer: 1024, drop_last: false, update_in_backward: false,
  final_weights: last, compile: false, timeout: 600.0, workers: 0, tensorboard: false}
seed: 0
