"""An orthogonal `nn.RNN` reads handwritten digits one pixel at a time.

The digits are by Alpaydin and Kaynak, and come with scikit-learn.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

import geobis


def main(steps: int = 600) -> dict[str, float]:
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    sequences = (pixels.float() / 16)[:, :, None]
    training, held_out = torch.randperm(len(labels)).split(1400)

    model = nn.ModuleDict({"rnn": nn.RNN(1, 64, batch_first=True), "readout": nn.Linear(64, 10)})
    optimizer = geobis.Adam(geobis.param_groups(model, orthogonal=["rnn.weight_hh*"]), lr=2e-3)

    def classify(chosen: torch.Tensor) -> torch.Tensor:
        return model["readout"](model["rnn"](sequences[chosen])[0][:, -1])

    for _ in range(steps):
        batch = training[torch.randint(len(training), (64,))]
        optimizer.zero_grad()
        nn.functional.cross_entropy(classify(batch), labels[batch]).backward()
        optimizer.step()
    return {
        "accuracy": (classify(held_out).argmax(1) == labels[held_out]).float().mean().item(),
        "constraint error": geobis.constraint_error(model.get_parameter("rnn.weight_hh_l0")),
    }


if __name__ == "__main__":
    print(main())
