"""What knows about models: `param_groups`, LoRA, and timing a training step."""
