# Fine-tune a Hugging Face language model with LoRA. It needs the finetune extra, and downloads
# the model. docs/fine-tuning.md describes the data.
#   paramreg train finetune data.train=chats.jsonl --out run
#   paramreg export run --out tuned --merge
# To train all of the model, add: task.lora=null optimizer.lr.start=5e-5 optimizer.state_bits=8
seed: 0

task:
  type: causal_lm
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  context: 256
  lora: {rank: 8}

optimizer: {type: adamw, lr: {type: cosine, start: 1e-3, end: 0}, weight_decay: 0}

train: {epochs: 1, batch_size: 8, max_grad_norm: 1, keep_checkpoints: 1}
