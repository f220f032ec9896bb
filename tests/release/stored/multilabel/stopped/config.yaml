# Written by paramreg (format 1): the run's config, with overrides, defaults and full paths.
task: {type: multilabel, rows: 32, width: 4, levels: 2, validation: 0.25, encoder: hashed, min_count: 2,
  lead: 0.0, max_length: 128, dropout: 0.0, beam: 10, negatives: 256, top_k: 5, text_key: text, labels_key: labels}
data: {train: /DATA/texts.jsonl}
optimizer:
  type: adam
  lr: {type: linear, start: 0.05, end: 0.01, warmup: 0}
  eps: 0.001
  lr_scale: 1.0
  grad_scale: 1.0
  capacity_ratio: 1.0
  min_capacity: 8192
  weight_decay: 0.0
  maximize: false
  betas: [0.9, 0.999]
  amsgrad: false
  decoupled_weight_decay: false
precision: {params: float32}
train: {batch_size: 8, keep_checkpoints: 1, backend: torch, device: cpu, accumulation: 1, shuffle: true,
  drop_last: false, strategy: ddp, timeout: 600.0, workers: 0, tensorboard: false}
stages:
- steps: 4
  task: {level: 1}
- steps: 3
  task: {level: 2}
seed: 0
