"""Every geometry, by the name that users give."""

from geobis.geometry.base import Geometry
from geobis.geometry.hyperbolic import Lorentz, Poincare
from geobis.geometry.isospectral import Isospectral
from geobis.geometry.orthogonal import Grassmann, Orthogonal
from geobis.geometry.sphere import Sphere

GEOMETRIES: dict[str, Geometry] = {
    "orthogonal": Orthogonal(),
    "grassmann": Grassmann(),
    "isospectral": Isospectral(),
    "sphere": Sphere(),
    "lorentz": Lorentz(),
    "poincare": Poincare(),
}
