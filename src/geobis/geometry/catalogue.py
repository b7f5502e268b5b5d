"""Every geometry, by the name that users give."""

from collections.abc import Mapping
from typing import Any

from geobis.geometry.base import Geometry
from geobis.geometry.fixed_norm import FixedNorm
from geobis.geometry.fixed_rank import FixedRank
from geobis.geometry.hyperbolic import Lorentz, Poincare
from geobis.geometry.isospectral import Isospectral
from geobis.geometry.orthogonal import Grassmann, Orthogonal
from geobis.geometry.rotation import Rotation
from geobis.geometry.simplex import Simplex
from geobis.geometry.spd import SPD
from geobis.geometry.sphere import Sphere

GEOMETRIES: dict[str, type[Geometry]] = {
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
}


def build_geometry(options: Mapping[str, Any]) -> Geometry:
    """The geometry of `options["manifold"]`, with those of the options that are its fields."""
    kind = GEOMETRIES[options["manifold"]]
    return kind(**{name: options[name] for name in kind.__dataclass_fields__ if name in options})
