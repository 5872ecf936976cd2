"""LoRA adapters in PEFT's format: reading, applying and merging them."""
