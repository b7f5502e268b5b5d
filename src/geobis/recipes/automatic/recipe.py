"""A model's groups, and the rate of each parameter in them.

The groups depend on no weight's value, so a stored state or a scheduler always fits them. A layer
that needs another rate than its group's gets a *share*: a factor that multiplies the group's rate.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import median_low
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from geobis.optim.annealing import peak_of
from geobis.optim.options import Group, check_integer, is_on
from geobis.recipes.automatic import rates
from geobis.recipes.automatic.evidence import Subject, verdicts_on
from geobis.recipes.automatic.factors import USUAL_SCALE, factors_of, scales_of
from geobis.recipes.automatic.overrides import Overrides, corrected, corrections_of
from geobis.recipes.automatic.roles import Role, roles_of
from geobis.recipes.automatic.structure import Structure
from geobis.recipes.patterns import names_of

# Shares are rounded to powers of this, since each distinct rate launches a separate step.
SHARE_RATIO = 2**0.5


class Recipe:
    """The role of each of a model's parameters, and what is needed to choose its rate.

    It holds names and no tensor, since a training framework may replace the parameters when it
    shards them.
    """

    def __init__(
        self,
        model: nn.Module,
        steps: int | None,
        tokens: int | None,
        pretrained: bool | None,
        overrides: Overrides,
        lr: float | None,
        euclidean_lr: float | None,
    ) -> None:
        check_integer("steps", steps := rates.ASSUMED_STEPS if steps is None else steps, 1)
        check_integer("batch_tokens", 1 if tokens is None else tokens, 1)
        is_on({"pretrained": pretrained}, "pretrained")
        structure = Structure(model)
        names = names_of(model)
        roles = roles_of(structure)
        corrections = corrections_of(overrides, names)
        quantised = {each.path for each in structure.held if each.parameter not in roles}
        self.lr = lr
        self.roles: dict[str, Role] = {}
        self._subjects: dict[str, Subject] = {}
        #: The rates that the user gave.
        self._given: dict[str, float] = {}
        for held in structure.held:
            name = names[held.parameter][0]
            given = corrections.get(held.parameter, {})
            if held.parameter not in roles or name in self.roles:
                continue
            role = roles[held.parameter] = corrected(roles[held.parameter], given, held, structure)
            self.roles[name] = role
            said = given.get("pretrained", True if held.path in quantised else pretrained)
            self._subjects[name] = Subject(held.name, role.name == "vector", said)
            rate = given.get("lr", None if role.name in rates.CONSTRAINED else euclidean_lr)
            if rate is not None:
                self._given[name] = float(rate)
        self._apart = {names[each][0] for each, given in corrections.items() if "lr" in given}
        self._factors = factors_of(model, names)
        norms = (each for each in structure.held if isinstance(each.module, _BatchNorm))
        batch_norm = any(each.parameter.requires_grad for each in norms)
        self.run = rates.Run.of(steps, tokens, _speaking(roles), batch_norm)

    def groups(self, model: nn.Module) -> tuple[list[Group], float]:
        """The constrained groups and then the free ones, and the hidden matrices' usual rate."""
        named = {aliases[0]: parameter for parameter, aliases in names_of(model).items()}
        groups: dict[object, Group] = {}
        for name, role in self.roles.items():
            options = _options(role)
            apart = self._given[name] if name in self._apart else None
            kind = role.name, str(options), role.inputs, apart
            group = groups.setdefault(kind, {"params": [], "param_names": [], **options})
            group["params"].append(named[name])
            group["param_names"].append(name)
        ordered = sorted(groups.values(), key=lambda group: group["manifold"] == "euclidean")
        wanted, usual = self._rates(ordered, self.lr)
        for group in ordered:
            group["lr"] = group["built_lr"] = _typical(group["params"], wanted)
            group["lr_shares"] = _shares(group, wanted, group["lr"])
            group["judged"] = False
        return ordered, usual

    def judge(self, groups: Sequence[Group]) -> None:
        """Give each parameter the share of its group's rate that its weights now call for."""
        peaks = set(map(peak_of, groups))
        levelled = len(peaks) == 1 < len({group["built_lr"] for group in groups})
        # OneCycleLR and CyclicLR give every group the same rate. That rate is treated as `lr`.
        peak = peaks.pop() if levelled and "initial_lr" in groups[0] else None
        wanted, _ = self._rates(groups, peak or self.lr)
        for group in groups:
            # If the user wrote one rate to every group, each group's typical parameter takes
            # exactly that rate.
            stands_for = _typical(group["params"], wanted) if levelled else group["built_lr"]
            group["lr_shares"] = _shares(group, wanted, peak or stands_for)

    def _rates(
        self, groups: Sequence[Group], lr: float | None
    ) -> tuple[dict[Tensor, float], float]:
        """Each parameter's rate, and the hidden matrices' usual rate.

        This also records in each group's `"trained"` how surely each parameter is trained.
        """
        names = {p: n for g in groups for p, n in zip(g["params"], g["param_names"], strict=True)}
        verdicts = verdicts_on({each: self._subjects[name] for each, name in names.items()})
        for group in groups:
            group["trained"] = tuple(round(verdicts[each].trained, 2) for each in group["params"])
        roles = {each: self.roles[name] for each, name in names.items()}
        sizes: dict[Any, float] = {name: verdicts[each].size for each, name in names.items()}
        scales = {name: USUAL_SCALE for name, role in self.roles.items() if role.name == "adapter"}
        for factors in self._factors:
            found = scales_of(factors, self.roles[factors.down].inputs or 1, sizes)
            scales |= {name: scale for name, scale in found.items() if name in scales}
        sizes |= scales
        wanted = {
            each: self.run.rate(role, verdicts[each].trained, sizes[names[each]])
            for each, role in roles.items()
        }
        hidden = [each for each, role in roles.items() if role.name in rates.CONSTRAINED]
        usual = _typical(hidden, wanted) if hidden else self.run.rate(Role("hidden", 1), 0, 0)
        if lr is not None:
            wanted = {each: lr * (rate / usual) for each, rate in wanted.items()}
            usual = lr
        given = {each: self._given[name] for each, name in names.items() if name in self._given}
        return wanted | given, usual


def _options(role: Role) -> dict[str, Any]:
    view = {key: value for key, value in (role.view or {}).items() if value is not None}
    if role.name == "hidden":
        return {"role": role.name, "manifold": "fixed-norm", "grow_to": role.inputs**-0.5, **view}
    if role.name == "orthogonal":
        return {"role": role.name, "manifold": "orthogonal", **view}
    return {"role": role.name, "manifold": "euclidean"}


def _speaking(roles: Mapping[Tensor, Role]) -> list[tuple[Tensor, Role]]:
    """The weights that decide the model's width. Frozen ones count if the model has adapters."""
    adapted = any(role.name == "adapter" for role in roles.values())
    trainable = [pair for pair in roles.items() if adapted or pair[0].requires_grad]
    return trainable or list(roles.items())


def _typical(parameters: Sequence[Tensor], wanted: Mapping[Tensor, float]) -> float:
    """The median wanted rate of the trainable parameters, or of all if all are frozen."""
    speaking = [each for each in parameters if each.requires_grad] or parameters
    return median_low(wanted[each] for each in speaking)


def _shares(group: Group, wanted: Mapping[Tensor, float], lr: float) -> tuple[float, ...]:
    ratios = (wanted[each] / lr if lr else 1 for each in group["params"])
    return tuple(ratio and SHARE_RATIO ** round(math.log(ratio, SHARE_RATIO)) for ratio in ratios)
