"""Training under orthogonality and other manifold constraints, by sampled steps."""

from geobis import analysis, nn
from geobis.constraints.functions import constraint_error, project_
from geobis.designs.standalone import sample, water_fill
from geobis.maps.functions import distance, expmap, logmap, mean
from geobis.optim.rules.adam import Adam
from geobis.optim.rules.sgd import SGD
from geobis.optim.stored.pickles import register_old_places
from geobis.recipes.costs import measure_costs
from geobis.recipes.groups import param_groups
from geobis.recipes.lora.optimizer import lora_optimizer
from geobis.recipes.muon import Muon
from geobis.recipes.report import self_test
from geobis.recipes.rotating.hadamard import hadamard
from geobis.recipes.rotating.rotate import rotate_model
from geobis.solvers.lbfgs import LBFGS

register_old_places(SGD, Adam, Muon, LBFGS)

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
