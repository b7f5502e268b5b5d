"""Matching a model's parameters against shell-style patterns."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from geobis.layout import FLATTENED, is_flattened
from geobis.manifolds import MANIFOLD_NAMES
from geobis.optim.options import DEFAULTS, check_group_keys, check_keywords_fit, plain, suggestion

Patterns = str | Iterable[str] | Mapping[str, Mapping[str, Any]]
Names = dict[Tensor, list[str]]

# Wrappers put these into the names of what they wrap.
_WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.")
_RULE_OPTIONS = ("lr", "weight_decay", "momentum", "betas", "eps", "memory")


def names_of(model: nn.Module) -> Names:
    """Every name of each parameter, since weights may be tied: without wrappers, then with."""
    names: Names = defaultdict(list)
    parallel = isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        bare = name
        for wrapper in _WRAPPERS:
            bare = bare.replace(wrapper, "")
        names[parameter] += [bare.removeprefix("module.") if parallel else bare, name]
    return names


def match(
    names: Names, patterns: Mapping[str, Patterns], exclude: str | Iterable[str]
) -> dict[Tensor, tuple[str, dict[str, Any]]]:
    """The manifold and the options of each parameter that a pattern matches."""
    named = {name: p for p, known in names.items() for name in known}

    def matches(pattern: str, keyword: str) -> list[Tensor]:
        # A model may list thousands of plain names, each of which would be a pass over all.
        is_name = pattern in named and not set(pattern) & set("*?[")
        return [named[pattern]] if is_name else find(names, pattern, keyword)

    excluded = {
        p for pattern in _with_options(exclude, "exclude") for p in matches(pattern, "exclude")
    }
    chosen: dict[Tensor, tuple[str, dict[str, Any]]] = {}
    for keyword, listed in patterns.items():
        manifold = keyword.replace("_", "-")
        if manifold not in MANIFOLD_NAMES:
            hint = suggestion(manifold, [*MANIFOLD_NAMES, "exclude"])
            raise ValueError(
                f"{keyword} is not a manifold.{hint} Use one of {list(MANIFOLD_NAMES)}, "
                "and give options as {pattern: {option: value}}."
            )
        for pattern, options in _with_options(listed, manifold).items():
            for parameter in matches(pattern, manifold):
                if manifold != "euclidean" and parameter in excluded:
                    continue
                earlier, merged = chosen.setdefault(parameter, (manifold, {}))
                if earlier != manifold:
                    raise ValueError(
                        f"{names[parameter][0]} matches both {earlier} and {manifold}. Narrow one "
                        "of the patterns, or name it in exclude to leave it Euclidean."
                    )
                merged.update(options)
    return {parameter: ("euclidean", {}) for parameter in excluded} | chosen


def _with_options(listed: Any, keyword: str) -> dict[str, dict[str, Any]]:
    given = listed if isinstance(listed, Mapping) else None
    patterns = (
        list(listed) if isinstance(listed, Iterable) and not isinstance(listed, str) else [listed]
    )
    found = {}
    for pattern in patterns:
        options = {} if given is None else given[pattern]
        takes_options = isinstance(options, Mapping) and not (options and keyword == "exclude")
        if not isinstance(pattern, str) or not takes_options:
            form = "" if keyword == "exclude" else ", or {pattern: {option: value}}"
            raise ValueError(f"{keyword}={listed!r} is not valid. Give a list of patterns{form}.")
        if fixed := {"params", "names", "manifold"} & options.keys():
            raise ValueError(f"{min(fixed)} is not an option of {pattern!r}. Leave it out.")
        check_group_keys(options, [*DEFAULTS, *_RULE_OPTIONS], keyword)
        check_keywords_fit(options, [{"manifold": keyword}])
        found[pattern] = {key: plain(value) for key, value in options.items()}
    return found


def find(names: Names, pattern: str, keyword: str) -> list[Tensor]:
    """The parameters that a pattern matches. If there is none, the error names the keyword."""
    found = [p for p, known in names.items() if any(fnmatchcase(name, pattern) for name in known)]
    if not found:
        known = [aliases[0] for aliases in names.values()]
        flattened = f" {FLATTENED}" if any(map(is_flattened, names)) else ""
        raise ValueError(
            f"The pattern {pattern!r} in {keyword} matches no parameter."
            f"{suggestion(pattern, known, cutoff=0.4)} A pattern matches a whole name of "
            f"model.named_parameters(), such as {known[:4]}, and * stands for anything.{flattened}"
        )
    return found
