"""`lora_optimizer`, and what it needs to know of PEFT's adapters."""
