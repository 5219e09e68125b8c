"""LoRA through PEFT. PEFT is optional, so nothing here imports it."""
