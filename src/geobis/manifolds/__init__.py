"""The manifolds, one to a file, and the names that users give them. Start at `base.py`."""

from collections.abc import Mapping
from typing import Any

from geobis.manifolds.base import Manifold
from geobis.manifolds.doubly_stochastic import DoublyStochastic
from geobis.manifolds.fixed_norm import FixedNorm
from geobis.manifolds.fixed_rank import FixedRank
from geobis.manifolds.grassmann import Grassmann
from geobis.manifolds.isospectral import Isospectral
from geobis.manifolds.lorentz import Lorentz
from geobis.manifolds.orthogonal import Orthogonal
from geobis.manifolds.poincare import Poincare
from geobis.manifolds.rotation import Rotation
from geobis.manifolds.simplex import Simplex
from geobis.manifolds.spd import SPD
from geobis.manifolds.sphere import Sphere

MANIFOLDS: dict[str, type[Manifold]] = {
    "orthogonal": Orthogonal,
    "grassmann": Grassmann,
    "isospectral": Isospectral,
    "sphere": Sphere,
    "lorentz": Lorentz,
    "poincare": Poincare,
    "rotation": Rotation,
    "spd": SPD,
    "fixed-rank": FixedRank,
    "fixed-norm": FixedNorm,
    "simplex": Simplex,
    "doubly-stochastic": DoublyStochastic,
}
#: The values of the option `manifold`.
MANIFOLD_NAMES = (*MANIFOLDS, "euclidean")


def build_manifold(options: Mapping[str, Any]) -> Manifold:
    """The manifold that the options name. Each of its fields is the option of the same name."""
    kind = MANIFOLDS[options["manifold"]]
    return kind(**{name: options[name] for name in kind.__dataclass_fields__ if name in options})


def manifolds_that_take(option: str) -> list[str]:
    """Their names."""
    return [name for name, kind in MANIFOLDS.items() if option in kind.options]
