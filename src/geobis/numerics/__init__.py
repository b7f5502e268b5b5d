"""Formulas on plain tensors that several manifolds share."""
