"""The names under which pickles from earlier releases look for the optimizers."""

import sys
from types import ModuleType

#: For each module of an earlier release, the optimizers that lay there and no longer do.
OLD_PLACES = {
    "geobis.optim.optimizers": ("SGD", "Adam", "Muon"),
    "geobis.optim.rules.muon": ("Muon",),
    "geobis.optim.lbfgs.optimizer": ("LBFGS",),
}


def register_old_places(*optimizers: type) -> None:
    """Let `pickle` find these classes where they once lay."""
    by_name = {optimizer.__name__: optimizer for optimizer in optimizers}
    for place, names in OLD_PLACES.items():
        module = sys.modules.setdefault(place, ModuleType(place))
        for name in names:
            setattr(module, name, by_name[name])
