# The run of shakespeare.yaml in about 5 bytes a parameter, where float32 AdamW takes 16.
# On a CPU without bfloat16 instructions it is about 15 times slower. See docs/storage.md.
#   paramreg train shakespeare_lean data.train=input.txt
base: shakespeare

precision: {params: bfloat16, grads: bfloat16}

optimizer:
  master: extra8
  state_bits: 8
  modifiers: [{type: clip_norm, norm: 1}] # the global norm would need all gradients at once

train: {update_in_backward: true, max_grad_norm: null}
