"""Changes of basis, and the ones that balance a product's two sides.

A row x of inputs becomes x·T, and a row w of weights becomes w·T⁻ᵀ, so that x·wᵀ stays the same.
T is a vector of scales, a matrix, or a stack of matrices with one for each head.
"""

import torch
from torch import Tensor

# A channel that was silent in the samples may not be so in other text. Each counts as at least
# this share of the mean power.
DAMPING = 0.05


def mapped(rows: Tensor, basis: Tensor | None) -> Tensor:
    """x·T. With grouped queries, neighbouring heads share a matrix."""
    if basis is None:
        return rows
    basis = basis.to(rows)
    if basis.ndim == 1:
        return rows * basis
    if basis.ndim == 2:
        return rows @ basis
    heads = rows.unflatten(-1, (len(basis), -1, basis.shape[-1]))
    return torch.einsum("...hqa,hab->...hqb", heads, basis).flatten(-3)


def dual(basis: Tensor) -> Tensor:
    """T⁻ᵀ."""
    return basis.reciprocal() if basis.ndim == 1 else basis.inverse().mT


def powers(rows: Tensor) -> Tensor:
    """The mean square of each column."""
    found = rows.square().mean(0)
    return found + DAMPING * found.mean() + 1e-30


def balancing_scales(weights: Tensor, inputs: Tensor) -> Tensor:
    """The scales under which each column has the same power on both sides."""
    logarithms = (powers(weights) / powers(inputs)).log() / 4
    return (logarithms - logarithms.mean()).exp()


def balancing_matrices(
    weights: list[Tensor], inputs: list[Tensor], heads: int, size: int
) -> Tensor:
    """For each head, the symmetric T under which both sides have the same second moment.

    A side may have several sets of rows, which count alike.
    """
    of_weights = torch.stack([_moments(rows, heads, size) for rows in weights]).mean(0)
    of_inputs = torch.stack([_moments(rows, heads, size) for rows in inputs]).mean(0)
    root = _power(of_inputs, 0.5)
    inverse_root = _power(of_inputs, -0.5)
    return _power(inverse_root @ _power(root @ of_weights @ root, 0.5) @ inverse_root, 0.5)


def _moments(rows: Tensor, heads: int, size: int) -> Tensor:
    parts = rows.cpu().double().unflatten(-1, (heads, -1, size))
    moments = torch.einsum("rhqa,rhqb->hab", parts, parts)
    level = moments.diagonal(0, -2, -1).mean() + 1e-30
    return moments / level + DAMPING * torch.eye(size).to(moments)


def _power(matrices: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrices)
    return vectors * values[..., None, :] ** exponent @ vectors.mT


def keeping_the_mean(rotation: Tensor) -> Tensor:
    """The rotation, and then the least turn that brings a row of ones back to itself.

    Only such a rotation commutes with subtracting the mean.
    """
    ones = rotation.new_full(rotation.shape[:1], len(rotation) ** -0.5)
    image = ones @ rotation
    middle = image + ones
    mirrored = rotation - torch.outer(rotation @ middle, middle) / (1 + image @ ones)
    return mirrored + 2 * torch.outer(ones, ones)
