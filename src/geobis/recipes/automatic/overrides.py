"""The user's corrections of a role, a rate, a split, or whether a layer is trained."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from geobis.optim.options import check_number, is_on, plain, suggestion
from geobis.recipes.automatic.rates import DENSE_RATES, FREE_RATES
from geobis.recipes.automatic.roles import Role, as_hidden, with_split
from geobis.recipes.automatic.splits import heads_in
from geobis.recipes.automatic.structure import Held, Structure
from geobis.recipes.patterns import Names, find

Overrides = Mapping[str, Mapping[str, Any]]
KEYS = ("role", "lr", "split", "pretrained")
ROLES = ("hidden", "adapter", *FREE_RATES, *DENSE_RATES)


def corrections_of(overrides: Overrides, names: Names) -> dict[Tensor, dict[str, Any]]:
    """Each matching parameter's corrections. If several patterns give a key, the last counts."""
    if not isinstance(overrides, Mapping) or not all(
        isinstance(pattern, str) and isinstance(given, Mapping)
        for pattern, given in overrides.items()
    ):
        raise ValueError(f"overrides={overrides!r} is not valid. Give {{pattern: {{key: value}}}}.")
    found: dict[Tensor, dict[str, Any]] = {}
    for pattern, given in overrides.items():
        _check(pattern, given)
        matches = find(names, pattern, "overrides")
        shaping = "split" in given or given.get("role", "vector") != "vector"
        if shaping and all(each.ndim < 2 for each in matches):
            raise ValueError(
                f"{pattern!r} in overrides matches no matrix, which its role or split needs."
            )
        for parameter in matches:
            found.setdefault(parameter, {}).update(given)
    return found


def _check(pattern: str, given: Mapping[str, Any]) -> None:
    for key in given.keys() - KEYS:
        raise ValueError(
            f"{key!r} in overrides[{pattern!r}] is not a key.{suggestion(key, KEYS)} "
            f"The keys are {list(KEYS)}."
        )
    if (role := given.get("role", "hidden")) not in ROLES:
        raise ValueError(
            f"role={role!r} in overrides[{pattern!r}] is unknown.{suggestion(role, ROLES)} "
            f"Use one of {list(ROLES)}."
        )
    check_number("lr", given.get("lr", 0))
    is_on(given, "pretrained")


def corrected(role: Role, given: Mapping[str, Any], held: Held, structure: Structure) -> Role:
    """A matrix's corrected role. A bias keeps its role, even if its layer's pattern matches it."""
    if role.name == "vector" and (held.parameter.ndim < 2 or "role" not in given):
        return role
    if (name := given.get("role", role.name)) != role.name:
        if role.name == "orthogonal":
            raise ValueError(
                f"{held.name} is a factor of an orthogonal convolution, which role={name!r} would "
                "spoil. Narrow the pattern in overrides that matches it."
            )
        hidden, _ = as_hidden(held)
        role = hidden if name == "hidden" else Role(name, role.inputs or hidden.inputs)
    if "split" not in given:
        return role
    if role.name != "hidden":
        raise ValueError(
            f"split is for hidden matrices, and {held.name} has the role {role.name!r}. Narrow "
            "the pattern in overrides, or give it role='hidden' too."
        )
    split = plain(given["split"])
    if split == "heads" and not (split := heads_in(structure, held, as_hidden(held)[1])):
        raise ValueError(
            f"split='heads' finds no size of a head that fits {held.name}. Give their number."
        )
    if isinstance(split, str):
        raise ValueError(f"split={split!r} is not valid. Give a number, proportions or 'heads'.")
    return with_split(role, held, None if split in (None, 1) else split)
