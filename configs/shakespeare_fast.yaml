# The model of shakespeare.yaml in a fifth of its steps, with NorMuon on the blocks' matrices.
# The settings were chosen on the last 60,000 characters of the training part.
#   paramreg train shakespeare_fast data.train=input.txt
base: shakespeare

optimizer:
  # Warm up, hold, then fall to 0 at the last step. Muon follows the same rate, scaled.
  lr: &rate
    type: piecewise
    boundaries: [135]
    values:
      - {type: linear, start: 7e-3, end: 7e-3, warmup: 10}
      - {type: linear, start: 7e-3, end: 0}
  weight_decay: 0

policies:
  - {name: positions.weight, set: {lr_scale: 2}}
  - name: blocks.*
    ndim: 2
    optimizer:
      type: muon
      lr: *rate
      lr_scale: 7
      momentum: 0.85
      weight_decay: 0
      normalize: true
      ns_coefficients: # Polar Express (Amsel et al., 2025)
        - [8.157, -22.483, 15.879]
        - [4.043, -2.809, 0.5]
        - [3.892, -2.772, 0.506]
        - [3.286, -2.368, 0.464]
        - [2.347, -1.71, 0.423]
  - {name: "*.qkv.weight", set: {split: 3}}

train: {steps: 410, eval_every: null, checkpoint_every: null}
