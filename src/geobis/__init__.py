"""Training under orthogonality and other manifold constraints, by sampled steps."""

import sys

from geobis import analysis, nn
from geobis.designs.standalone import sample, water_fill
from geobis.geometry.constraints import constraint_error, project_
from geobis.maps.functions import distance, expmap, logmap, mean
from geobis.optim.rules.adam import Adam
from geobis.optim.rules.sgd import SGD
from geobis.recipes.costs import measure_costs
from geobis.recipes.groups import param_groups
from geobis.recipes.lora import lora_optimizer
from geobis.recipes.muon import Muon
from geobis.recipes.report import self_test
from geobis.recipes.rotating.hadamard import hadamard
from geobis.recipes.rotating.rotate import rotate_model
from geobis.solvers.lbfgs import LBFGS

# Stored pickles look for the optimizers under these names.
sys.modules["geobis.optim.optimizers"] = sys.modules[__name__]
vars(sys.modules["geobis.optim.rules.muon"])["Muon"] = Muon
sys.modules["geobis.optim.lbfgs.optimizer"] = sys.modules[LBFGS.__module__]

__all__ = [
    "LBFGS",
    "SGD",
    "Adam",
    "Muon",
    "analysis",
    "constraint_error",
    "distance",
    "expmap",
    "hadamard",
    "logmap",
    "lora_optimizer",
    "mean",
    "measure_costs",
    "nn",
    "param_groups",
    "project_",
    "rotate_model",
    "sample",
    "self_test",
    "water_fill",
]
