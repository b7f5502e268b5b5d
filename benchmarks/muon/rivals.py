"""PyTorch's Muon and SOAP, set up for a model as a careful user would, and their tuning."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from filelock import FileLock
from torch import Tensor, nn

from benchmarks.muon.jobs import MODELS, Build, Job, Run
from benchmarks.racing import TUNING_SEEDS

#: Every run that tuned a rival, by its job and its settings.
TRIALS = Path(__file__).with_name("trials.json")
# A change that gains less than this is noise, and is not followed further.
LEAST_GAIN = 0.002


class Settings(NamedTuple):
    """What a rival has tuned, in this order. An intake is one minus a momentum's decay."""

    hidden: float = 0.04
    intake: float = 0.2
    embeddings: float = 0.16
    head: float = 0.016
    rest: float = 0.02
    first_intake: float = 0.2
    second_intake: float = 0.05
    weight_decay: float = 0.1

    def __str__(self) -> str:
        return " ".join(f"{value:g}" for value in self)


def _matrices(name: str, tensor: Tensor) -> list[Tensor]:
    """Views with the outputs as rows: one for each expert, and each part of a fused weight."""
    if re.search(r"\.c_(attn|proj|fc)\.", name):
        tensor = tensor.T
    parts = 3 if "c_attn" in name else 2 if "gate_up" in name else 1
    stack = tensor if tensor.ndim == 3 else [tensor.flatten(1)]
    return [part for matrix in stack for part in matrix.chunk(parts)]


def _role(name: str, parameter: Tensor) -> str:
    if parameter.ndim < 2 or re.search(r"embedder|patch_embeddings|mlp\.gate\.", name):
        return "rest"
    if re.search("head|classifier", name):
        return "head"
    return "embeddings" if re.search("embed|wte|wpe", name) else "hidden"


def on_views(kind: Any, named: list[tuple[str, Tensor]], **options: Any) -> Any:
    """An optimizer that takes only matrices, on views of any hidden weights."""
    views = [view for name, weight in named for view in _matrices(name, weight.data)]
    optimizer = kind(views, **options)

    def share_gradients(*_: Any) -> None:
        gradients = [view for name, weight in named for view in _matrices(name, weight.grad)]
        for view, gradient in zip(views, gradients, strict=True):
            view.grad = gradient

    optimizer.register_step_pre_hook(share_gradients)
    return optimizer


class QuickestMuon(torch.optim.Muon):
    """PyTorch's Muon. It keeps its cast to bfloat16 only where the processor has such products."""

    def step(self, closure: Any = None) -> Any:
        if torch.cpu._is_avx512_bf16_supported():
            return super().step()
        with patch.object(Tensor, "bfloat16", Tensor.clone):
            return super().step()


def _hidden_optimizer(rival: str, named: list[tuple[str, Tensor]], settings: Settings) -> Any:
    options = {"lr": settings.hidden, "weight_decay": settings.weight_decay}
    betas = 1 - settings.intake, 1 - settings.second_intake
    if rival == "SOAP":
        from pytorch_optimizer import SOAP

        return on_views(SOAP, named, betas=betas, **options)
    return on_views(QuickestMuon, named, momentum=betas[0], **options)


def build_rival(rival: str, settings: Settings, for_head: Build | None = None) -> Build:
    """The rival takes the hidden matrices, and AdamW all else, unless the head has its own."""

    def build(model: nn.Module, job: Job) -> list[torch.optim.Optimizer]:
        named: dict[str, list[tuple[str, Tensor]]] = {}
        for name, parameter in model.named_parameters():
            named.setdefault(_role(name, parameter), []).append((name, parameter))
        hidden = _hidden_optimizer(rival, named.pop("hidden"), settings)
        heads = [] if for_head is None else for_head(model, job)
        for optimizer in heads:
            del named["head"]
            optimizer.param_groups = [g for g in optimizer.param_groups if g["role"] == "head"]
        groups = [{"params": own, "lr": getattr(settings, role)} for role, own in named.items()]
        betas = 1 - settings.first_intake, 1 - settings.second_intake
        return [hidden, *heads, torch.optim.AdamW(groups, betas=betas, weight_decay=0, fused=True)]

    return build


def remembered(path: Path, section: str, key: str, run: Run) -> float:
    """The run's final score, from a file if it is there. Several processes may fill that file."""

    def read() -> dict[str, dict[str, float]]:
        return json.loads(path.read_text()) if path.exists() else {}

    if key not in read().get(section, {}):
        score = run.final_score()
        print(f"{section}: {key}: {score:.4f} in {run.seconds:.0f} s", flush=True)
        with FileLock(path.with_suffix(".lock")):
            stored = read()
            kept = math.inf if math.isnan(score) else float(f"{score:.5g}")
            stored.setdefault(section, {})[key] = kept
            path.write_text(json.dumps(stored, indent=1, sort_keys=True) + "\n")
    return read()[section][key]


def tune(
    job: Job, rival: str, start: Settings, names: tuple[str, ...], data_dir: Path | None
) -> Settings:
    """Move each named setting in turn along a ladder, until both its neighbours are no better."""

    def score(settings: Settings) -> float:
        run = Run(job, build_rival(rival, settings), TUNING_SEEDS[0], data_dir)
        return remembered(TRIALS, f"{job}: {rival}", str(settings), run)

    roles = {_role(*each) for each in MODELS[job.model](job).named_parameters()}
    best = start
    for name in names:
        if name in ("embeddings", "head") and name not in roles:
            continue
        ratio = {"hidden": 1.5, "second_intake": 4, "weight_decay": 3}.get(name, 2)
        before = best
        for factor in (1 / ratio, ratio):
            gain = math.inf if best == before else 0
            while gain > LEAST_GAIN:
                value = float(f"{getattr(best, name) * factor:.3g}")
                if "intake" in name and value >= 1:
                    break
                tried = best._replace(**{name: value})
                gain = score(best) - score(tried)
                best = tried if gain > 0 else best
    return best
