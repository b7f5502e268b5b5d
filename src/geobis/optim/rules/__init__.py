"""The rules, one to a file: each turns gradients into a direction, and states its formula once."""
