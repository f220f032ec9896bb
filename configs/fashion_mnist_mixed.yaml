# The model of fashion_mnist.yaml with half parameters, LAMB and capacity growth.
#   apt-get install dataset-fashion-mnist
#   paramreg train fashion_mnist_mixed --nproc 2
base: fashion_mnist

precision:
  params: bfloat16
  keep_float32: {name: [conv.*, "*.norm.*"]} # few parameters, and slow in half on most CPUs

optimizer:
  type: lamb
  lr: {type: linear, start: 0.02, end: 0, warmup: 50}
  weight_decay: 0.01

policies:
  - tags: [norm, bias] # they start at 0 or 1, which is no guide to the size of a step
    optimizer: {type: adam, lr: {type: linear, start: 4e-3, end: 0, warmup: 50}}
  - tags: weight
    set: {capacity_ratio: {type: linear, start: 0.25, end: 1, steps: 400}}
