"""Reinforcement learning by evolution strategies.

Each step plays antithetic pairs of perturbed policies, and hands the smoothed gradient to an
ordinary optimizer. Episodes depend only on their seeds, so the result is the same for any number
of workers and replicas.
"""

import itertools
import time
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

import geobis
from geobis.experiments import replicas
from geobis.experiments.checkpoints import Checkpoint
from geobis.experiments.reinforcement.gradients import gradient_norms
from geobis.experiments.reinforcement.policies import Weights, build_optimizer, build_policy
from geobis.experiments.reinforcement.rollouts import (
    Episode,
    Snapshot,
    Trial,
    draw_noise,
    open_environment,
    play,
)
from geobis.experiments.results import Observer, Result, trace
from geobis.experiments.settings import Evolution
from geobis.experiments.workers import pool_of

# Humanoid has observations that never vary.
LEAST_DEVIATION = 1e-2


def evolve(
    settings: Evolution,
    workers: int = 1,
    observer: Observer | None = None,
    kept_at: Path | None = None,
) -> Result:
    """Train a policy, with `workers` processes playing episodes for each replica."""
    with pool_of(workers) as pool:
        warm_up_search(settings)
        search = _Search(settings, pool, workers)
        curve = trace(settings, search, Checkpoint(kept_at), observer)
    if "recurrent" not in search.policy:
        return Result(metric=search.metric, curve=curve)
    error = geobis.constraint_error(search.policy["recurrent"])
    norms = gradient_norms(search.snapshot(), (0, 0, 0))
    return Result(metric=search.metric, curve=curve, constraint_error=error, gradient_norms=norms)


def warm_up_search(settings: Evolution) -> None:
    """Check the settings on a throwaway policy, and compile its kernels off the clock."""
    search = _Search(settings, None, 1)
    for parameter in search.policy.values():
        parameter.grad = torch.randn_like(parameter)
    search.optimizer.step()


def estimate_gradient(
    weights: Weights, seeds: list[tuple[int, ...]], rewards: np.ndarray
) -> Weights:
    """The gradient of minus the smoothed reward, in units of the rewards' spread.

    `rewards` has a row for each seed: its noise added, then subtracted.
    """
    slopes = (rewards[:, 1] - rewards[:, 0]) / (2 * len(seeds) * (rewards.std() or 1))
    gradient = {name: np.zeros_like(weight) for name, weight in weights.items()}
    for seed, slope in zip(seeds, slopes.tolist(), strict=True):
        for name, noise in draw_noise(weights, seed).items():
            gradient[name] += slope * noise
    return gradient


class _Search:
    metric = "return"

    def __init__(self, settings: Evolution, pool: Executor | None, workers: int) -> None:
        self.settings = settings
        self.pool = pool
        self.workers = workers
        environment = open_environment(settings.environment)
        observations = environment.observation_space.shape[0]
        self.policy = build_policy(settings, observations, environment.action_space.shape[0])
        self.optimizer = build_optimizer(settings, self.policy)
        # One imaginary observation of mean 0 and variance 1 starts the running moments.
        self.seen = 1
        self.sums = np.zeros(observations)
        self.squares = np.ones(observations)
        self.worker_seconds = 0.0

    def cpu_clock(self) -> float:
        return time.process_time() + self.worker_seconds

    def advance(self, step: int) -> None:
        settings = self.settings
        snapshot = self.snapshot()
        seeds: list[tuple[int, ...]] = [
            (settings.seed, step, index) for index in range(settings.directions)
        ]
        trials = [Trial(seed, sign * settings.noise) for seed in seeds for sign in (1, -1)]
        episodes = self._play(snapshot, trials)
        rewards = np.array([episode.reward for episode in episodes]).reshape(-1, 2)
        for name, gradient in estimate_gradient(snapshot.weights, seeds, rewards).items():
            self.policy[name].grad = torch.from_numpy(gradient)
        self.optimizer.step()
        if settings.policy == "reorthogonalized" and step % settings.period == 0:
            geobis.project_(self.policy["recurrent"])
        for episode in episodes:
            self.seen += episode.steps
            self.sums += episode.observation_sum
            self.squares += episode.observation_squares

    def evaluate(self) -> float:
        # Training starts at step 1, so these starts are held out.
        trials = [Trial((0, 0, index), 0.0) for index in range(self.settings.episodes)]
        return fmean(episode.reward for episode in self._play(self.snapshot(), trials))

    def state_dict(self) -> dict[str, Any]:
        return {
            "policy": self.policy.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "seen": self.seen,
            "sums": self.sums.tolist(),
            "squares": self.squares.tolist(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.policy.load_state_dict(state["policy"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.seen = state["seen"]
        self.sums = np.array(state["sums"])
        self.squares = np.array(state["squares"])

    def snapshot(self) -> Snapshot:
        weights = {name: weight.detach().numpy().copy() for name, weight in self.policy.items()}
        mean = self.sums / self.seen
        deviation = np.sqrt(np.maximum(self.squares / self.seen - mean**2, LEAST_DEVIATION**2))
        return Snapshot(self.settings.environment, self.settings.horizon, weights, mean, deviation)

    def _play(self, snapshot: Snapshot, trials: list[Trial]) -> list[Episode]:
        mine = _shares(trials, replicas.count())[replicas.rank()]
        if self.pool is None:
            episodes = play(snapshot, mine)
        else:
            played = self.pool.map(partial(play, snapshot), _shares(mine, self.workers))
            episodes = list(itertools.chain.from_iterable(played))
            self.worker_seconds += sum(episode.cpu_seconds for episode in episodes)
        return list(itertools.chain.from_iterable(replicas.gather(episodes)))


def _shares(trials: list[Trial], count: int) -> list[list[Trial]]:
    edges = [len(trials) * index // count for index in range(count + 1)]
    return [trials[start:stop] for start, stop in itertools.pairwise(edges)]
