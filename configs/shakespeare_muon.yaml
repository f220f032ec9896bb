# The model of shakespeare.yaml, with Muon on the blocks' matrices and AdamW on the rest.
#   paramreg train shakespeare_muon data.train=input.txt
base: shakespeare

optimizer:
  lr: {type: linear, start: 3e-3, end: 0, warmup: 10}
  weight_decay: 0

policies:
  - name: blocks.*
    ndim: 2
    optimizer:
      type: muon
      lr: {type: linear, start: 0.04, end: 0, warmup: 10}
      momentum: 0.85
      weight_decay: 0

train: {steps: 500}
