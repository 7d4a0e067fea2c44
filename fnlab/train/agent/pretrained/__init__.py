"""Fine-tuning a causal language model of transformers, whole or with LoRA adapters."""
