"""The models of the race, each from its own start, and one training run."""

import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from benchmarks.muon.data import CONTEXT, Pictures, Text
from benchmarks.racing import TUNING_SEEDS

HEAD_SIZE = 32
# A larger batch is taken in parts of this many examples, which stay in cache.
PART = 64


class Job(NamedTuple):
    """A model, and how it is trained. A batch counts windows of text, or pictures."""

    model: str
    width: int = 128
    steps: int = 300
    batch: int = 32
    layers: int = 2
    vocabulary: int = 2048

    def __str__(self) -> str:
        sizes = self._asdict().items()
        usual = {"model": self.model, **self._field_defaults}
        return ", ".join([self.model, *(f"{k} {v}" for k, v in sizes if v != usual[k])])


Build = Callable[[nn.Module, Job], list[torch.optim.Optimizer]]


def _decoder(job: Job) -> dict[str, int]:
    return {
        "vocab_size": job.vocabulary,
        "hidden_size": job.width,
        "num_hidden_layers": job.layers,
        "num_attention_heads": job.width // HEAD_SIZE,
        "max_position_embeddings": CONTEXT,
        "use_cache": False,
    }


def _llama(job: Job) -> nn.Module:
    config = transformers.LlamaConfig(**_decoder(job), intermediate_size=job.width * 11 // 4)
    return transformers.LlamaForCausalLM(config)


def _gpt2(job: Job) -> nn.Module:
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(**_decoder(job), **dropouts, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def _mixtral(job: Job) -> nn.Module:
    config = transformers.MixtralConfig(
        **_decoder(job),
        num_key_value_heads=job.width // HEAD_SIZE // 2,
        num_local_experts=4,
        num_experts_per_tok=2,
        intermediate_size=job.width * 3 // 2,
    )
    return transformers.MixtralForCausalLM(config)


def _vit(job: Job) -> nn.Module:
    config = transformers.ViTConfig(
        hidden_size=job.width,
        intermediate_size=4 * job.width,
        num_hidden_layers=job.layers,
        num_attention_heads=job.width // HEAD_SIZE,
        image_size=32,
        patch_size=8,
        num_labels=10,
    )
    return transformers.ViTForImageClassification(config)


def _resnet(job: Job) -> nn.Module:
    config = transformers.ResNetConfig(
        hidden_sizes=[job.width // 4, job.width // 2, job.width],
        depths=[1, 1, 1],
        embedding_size=job.width // 4,
        layer_type="basic",
        num_labels=10,
    )
    return transformers.ResNetForImageClassification(config)


MODELS = {"Llama": _llama, "GPT-2": _gpt2, "Mixtral": _mixtral, "ViT": _vit, "ResNet": _resnet}


@cache
def data_of(job: Job, data_dir: Path | None) -> Text | Pictures:
    if data_dir is None:
        raise SystemExit("Give --data-dir a folder with gcide.dict.dz and cifar-10-batches-bin.")
    if job.model in ("ViT", "ResNet"):
        return Pictures(data_dir, counts_errors=job.model == "ResNet")
    return Text(data_dir, job.vocabulary)


def schedule(optimizer: torch.optim.Optimizer, steps: int) -> LambdaLR:
    """Warm up for a tenth of the steps, then fall in a straight line to zero."""
    return LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / steps, (steps - step) / (0.9 * steps))
    )


class Run:
    """One training run, with a warm-up and a linear decay."""

    def __init__(self, job: Job, build: Build, seed: int, data_dir: Path | None) -> None:
        torch.manual_seed(seed)
        self.job = job
        self.seed = seed
        self.data = data_of(job, data_dir)
        self.model = MODELS[job.model](job)
        self.optimizers = build(self.model, job)
        self.seconds = 0.0

    def steps(self) -> Iterator[None]:
        """Train, and pause after each step, so that several runs can take turns."""
        schedulers = [schedule(optimizer, self.job.steps) for optimizer in self.optimizers]
        for batch in self.data.batches(self.job.steps, self.job.batch, self.seed):
            begin = time.perf_counter()
            self.model.train().zero_grad()
            for part in batch.split(PART):
                (self.data.loss(self.model, part) * len(part) / len(batch)).backward()
            for optimizer, scheduler in zip(self.optimizers, schedulers, strict=True):
                optimizer.step()
                scheduler.step()
            self.seconds += time.perf_counter() - begin
            yield

    @torch.no_grad()
    def score(self) -> float:
        return self.data.score(self.model.eval(), tuning=self.seed in TUNING_SEEDS)

    def final_score(self) -> float:
        for _ in self.steps():
            pass
        return self.score()
