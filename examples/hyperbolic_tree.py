"""A real tree, Python's built-in exceptions, embedded in hyperbolic space and in flat space."""

import builtins

import torch
from torch import nn

import geobis

EDGE_LENGTH = 1.5


def tree_distances() -> torch.Tensor:
    """The number of edges between two exceptions, each joined to its first base class."""
    found = (kind for kind in vars(builtins).values() if isinstance(kind, type))
    kinds = dict.fromkeys(kind for kind in found if issubclass(kind, BaseException))

    def lineage(kind: type) -> set[type]:
        return set() if kind is object else {kind} | lineage(kind.__bases__[0])

    return torch.tensor([[len(lineage(one) ^ lineage(other)) for other in kinds] for one in kinds])


def distance(manifold: str, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if manifold == "euclidean":
        return (left - right).norm(dim=-1)
    return geobis.distance(left, right, manifold)


def distortion(manifold: str, steps: int) -> float:
    """The mean relative error of the distances, in five dimensions."""
    torch.manual_seed(0)
    edges = tree_distances()
    pairs = torch.triu_indices(len(edges), len(edges), 1)
    table = nn.Embedding(len(edges), 5, sparse=True, dtype=torch.float64)
    nn.init.normal_(table.weight, std=0.01)
    optimizer = geobis.Adam(table.parameters(), lr=0.2, manifold=manifold)

    def misfit(chosen: torch.Tensor, length: float) -> torch.Tensor:
        return distance(manifold, *table(chosen)) / length - edges[*chosen]

    # Hyperbolic space has its room far out, but branches can only untangle near the centre.
    for length in torch.linspace(0.3, 3, steps).clamp(max=EDGE_LENGTH).tolist():
        optimizer.zero_grad()
        misfit(pairs, length).square().mean().backward()
        optimizer.step()
    return (misfit(pairs, EDGE_LENGTH) / edges[*pairs]).abs().mean().item()


def main(steps: int = 400) -> dict[str, float]:
    return {f"distortion, {name}": distortion(name, steps) for name in ("poincare", "euclidean")}


if __name__ == "__main__":
    print(main())
