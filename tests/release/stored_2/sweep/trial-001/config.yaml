# Written by paramreg (format 2): the run's config, with overrides, defaults and full paths.
task: {type: language_model, layers: 1, heads: 1, width: 4, context: 4, sample_length: 0, dropout: 0.0,
  validation: 0.1}
data: {train: /DATA/text.txt}
optimizer: {type: sgd, lr: 0.12520653814999466, lr_scale: 1.0, grad_scale: 1.0, capacity_ratio: 1.0, min_capacity: 8192,
  state_bits: 32, master: float32, weight_decay: 0.0, maximize: false, momentum: 0.0, dampening: 0.0,
  nesterov: false}
precision: {grads: float32}
train: {steps: 3, batch_size: 4, backend: torch, device: cpu, accumulation: 1, shuffle: true, shuffle_buffer: 1024,
  drop_last: false, update_in_backward: false, keep_checkpoints: 2, final_weights: last, compile: false,
  strategy: ddp, timeout: 600.0, workers: 0, tensorboard: false}
seed: 0
