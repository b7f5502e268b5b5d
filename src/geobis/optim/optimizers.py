"""The public optimizers, under the name by which stored pickles look for them."""

from geobis.optim.rules.adam import Adam
from geobis.optim.rules.sgd import SGD

__all__ = ["SGD", "Adam"]
