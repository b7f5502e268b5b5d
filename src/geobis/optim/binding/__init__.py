"""What is settled before a step: options, plans, and the checks of tensors."""
