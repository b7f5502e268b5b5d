"""Riemannian L-BFGS, for problems with no noise."""
