"""The formulas of steps, as PyTorch functions of plain tensors.

They know nothing of parameters, groups, dtypes or processes, and they change none of their inputs.
"""
