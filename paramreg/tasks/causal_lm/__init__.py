"""Fine-tuning a Hugging Face language model, in full or with LoRA."""

from paramreg.tasks.causal_lm.lora import Lora
from paramreg.tasks.causal_lm.task import CausalLM

__all__ = ["CausalLM", "Lora"]
