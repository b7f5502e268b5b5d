"""Which node of one graph is which node of a shuffled, noisy copy of it?

The answer is a permutation matrix P, with AP near to PB for the graphs' adjacency matrices. Every
permutation is a corner of the doubly stochastic matrices, so P can be learnt among those, and then
rounded.
"""

import torch
from scipy.optimize import linear_sum_assignment

import geobis


def random_graph(nodes: int, density: float) -> torch.Tensor:
    upper = (torch.rand(nodes, nodes) < density).triu(1)
    return upper | upper.T


def match(first: torch.Tensor, second: torch.Tensor, steps: int = 200) -> torch.Tensor:
    """For each node of the first graph, its node in the second."""
    nodes = len(first)
    matching = torch.nn.Parameter(torch.full((nodes, nodes), 1 / nodes))
    optimizer = geobis.Adam([matching], lr=0.02, manifold="doubly-stochastic")
    for step in range(steps):
        optimizer.zero_grad()
        left, right = first @ matching, matching @ second
        # The first loss is convex, and finds the region. The second draws the matching to a corner.
        loss = (left - right).square().sum() if step < steps / 2 else -(left * right).sum()
        loss.backward()
        optimizer.step()
    _, partners = linear_sum_assignment(matching.detach(), maximize=True)
    return torch.from_numpy(partners)


def main(nodes: int = 100, noise: float = 0.02) -> dict[str, float]:
    torch.manual_seed(0)
    graph = random_graph(nodes, 0.2)
    truth = torch.randperm(nodes)
    order = truth.argsort()
    copy = (graph ^ random_graph(nodes, noise))[order][:, order]
    partners = match(graph.float(), copy.float())
    return {"share of nodes matched": float((partners == truth).float().mean())}


if __name__ == "__main__":
    print(main())
