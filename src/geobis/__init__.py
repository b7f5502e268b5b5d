"""Training under orthogonality and other manifold constraints, by sampled steps."""

from geobis import analysis, nn
from geobis.designs.standalone import sample, water_fill
from geobis.geometry.constraints import constraint_error, project_
from geobis.optim.costs import measure_costs
from geobis.optim.grouping.groups import param_groups
from geobis.optim.optimizers import SGD, Adam
from geobis.optim.rules.muon import Muon

__all__ = [
    "SGD",
    "Adam",
    "Muon",
    "analysis",
    "constraint_error",
    "measure_costs",
    "nn",
    "param_groups",
    "project_",
    "sample",
    "water_fill",
]
