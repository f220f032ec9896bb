# Fine-tune all of a Hugging Face language model, with little more than its weights on the GPU.
# The optimizer's state, the masters and the gradients stay on the host: see docs/offloading.md.
#   paramreg train finetune_offload task.model=MODEL data.train=chats.jsonl --out run
seed: 0

task:
  type: causal_lm
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  context: 256

optimizer:
  type: adamw
  lr: {type: cosine, start: 2e-5, end: 0}
  weight_decay: 0
  offload: true
  state_bits: 8
  master: extra8

precision: {params: bfloat16, grads: bfloat16}

# Micro-batches keep the activations small. Their gradients are summed on the host.
train: {epochs: 1, batch_size: 8, accumulation: 4, max_grad_norm: 1, keep_checkpoints: 1}
