"""Training under orthogonality and other manifold constraints, by sampled steps."""

from geobis import analysis, nn
from geobis.designs.standalone import sample, water_fill
from geobis.geometry.constraints import constraint_error, project_
from geobis.geometry.maps import distance, expmap, logmap
from geobis.optim.costs import measure_costs
from geobis.optim.grouping.groups import param_groups
from geobis.optim.lbfgs.optimizer import LBFGS
from geobis.optim.lora import lora_optimizer
from geobis.optim.optimizers import SGD, Adam
from geobis.optim.rules.muon import Muon

__all__ = [
    "LBFGS",
    "SGD",
    "Adam",
    "Muon",
    "analysis",
    "constraint_error",
    "distance",
    "expmap",
    "logmap",
    "lora_optimizer",
    "measure_costs",
    "nn",
    "param_groups",
    "project_",
    "sample",
    "water_fill",
]
