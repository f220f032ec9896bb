# The model of shakespeare.yaml in a fifth of its steps, with NorMuon on the blocks' matrices.
# Most steps train half of the blocks, which learn as fast at this length and cost half as much.
# The settings were chosen on the last 60,000 characters of the training part.
#   paramreg train shakespeare_fast data.train=input.txt
base: shakespeare

optimizer:
  # Warm up, hold, then fall to 0 at the last step. Muon follows the same rate, scaled.
  lr: &rate
    type: piecewise
    boundaries: [138]
    values:
      - {type: linear, start: 1e-2, end: 1e-2, warmup: 10, steps: 138}
      - {type: linear, start: 1e-2, end: 0, steps: 282}
  weight_decay: 0

policies:
  - {name: positions.weight, set: {lr_scale: 2}}
  - name: blocks.*
    ndim: 2
    optimizer:
      type: muon
      lr: *rate
      lr_scale: 4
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

train: {steps: null, eval_every: null, checkpoint_every: null}

stages:
  - {steps: 360, task: {layers: 2}}
  - {steps: 60}
