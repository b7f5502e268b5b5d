"""A small byte-level transformer, trained by `geobis.Muon` with nothing tuned.

It learns the file named on the command line, or else Python's own reference manual.
"""

import pydoc_data.topics
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

import geobis

CONTEXT, BATCH, HEAD_SIZE = 64, 16, 32


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        sizes = dict.fromkeys(("query", "key", "value", "out"), (width, width))
        sizes |= {"up": (width, 4 * width), "down": (4 * width, width)}
        self.matrices = nn.ModuleDict(
            {name: nn.Linear(*size, bias=False) for name, size in sizes.items()}
        )
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, stream: Tensor) -> Tensor:
        query, key, value, out, up, down = self.matrices.values()
        normed = self.first_norm(stream)
        heads = (
            layer(normed).unflatten(2, (-1, HEAD_SIZE)).transpose(1, 2)
            for layer in (query, key, value)
        )
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        stream = stream + out(attended.transpose(1, 2).flatten(2))
        return stream + down(nn.functional.gelu(up(self.second_norm(stream))))


class Transformer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each byte of the windows from those before it, in nats."""
        stream = self.blocks(self.bytes(windows[:, :-1]) + self.positions.weight)
        logits = self.head(self.norm(stream))
        return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def windows_of(text: bytes) -> Tensor:
    """Every run of `CONTEXT` bytes, with the one that follows it."""
    return torch.frombuffer(bytearray(text), dtype=torch.uint8).long().unfold(0, CONTEXT + 1, 1)


def main(text: bytes | None = None, steps: int = 300, width: int = 192) -> dict[str, float]:
    torch.manual_seed(0)
    text = text or "".join(pydoc_data.topics.topics.values()).encode()
    training, held_out = windows_of(text[: -len(text) // 10]), windows_of(text[-len(text) // 10 :])
    held_out = held_out[torch.randint(len(held_out), (256,))]

    model = Transformer(width)
    optimizer = geobis.Muon(model, steps=steps)

    before = model(held_out).item()
    for _ in range(steps):
        optimizer.zero_grad()
        model(training[torch.randint(len(training), (BATCH,))]).backward()
        optimizer.step()
    return {"nats a byte, before": before, "after": model(held_out).item()}


if __name__ == "__main__":
    print(main(*(Path(name).read_bytes() for name in sys.argv[1:2])))
