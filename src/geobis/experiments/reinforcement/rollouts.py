"""Plays episodes, in this process or in a pool of them."""

import functools
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from geobis.experiments.errors import InputError, require
from geobis.experiments.reinforcement.policies import Actor, Weights


@dataclass(frozen=True)
class Snapshot:
    """All that a worker needs to play the current policy."""

    environment: str
    horizon: int
    weights: Weights
    mean: np.ndarray
    deviation: np.ndarray

    def normalised(self, observation: np.ndarray) -> np.ndarray:
        return (observation - self.mean) / self.deviation


@dataclass(frozen=True)
class Trial:
    """An episode of the policy plus `scale` times the noise of `seed`, from that seed's start."""

    seed: tuple[int, ...]
    scale: float


@dataclass(frozen=True)
class Episode:
    reward: float
    steps: int
    observation_sum: np.ndarray
    observation_squares: np.ndarray
    cpu_seconds: float


@functools.cache
def open_environment(name: str) -> Any:
    gymnasium = require("gymnasium", "rl")
    try:
        environment = gymnasium.make(name, disable_env_checker=True)
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"'environment' is {name!r}: {error}") from error
    for space in (environment.observation_space, environment.action_space):
        if not isinstance(space, gymnasium.spaces.Box) or len(space.shape) != 1:
            raise InputError(
                f"'environment' is {name!r}, whose observations and actions are not both real "
                "vectors. Choose a MuJoCo task such as Swimmer-v5."
            )
    return environment


def draw_noise(weights: Weights, seed: tuple[int, ...]) -> Weights:
    """A Gaussian direction. Any process can draw it again, so only its seed has to travel."""
    generator = np.random.default_rng(seed)
    return {
        name: generator.standard_normal(weight.shape, np.float32)
        for name, weight in weights.items()
    }


def play(snapshot: Snapshot, trials: list[Trial]) -> list[Episode]:
    return [_play(snapshot, trial) for trial in trials]


def _play(snapshot: Snapshot, trial: Trial) -> Episode:
    started = time.process_time()
    noise = draw_noise(snapshot.weights, trial.seed)
    actor = Actor({name: snapshot.weights[name] + trial.scale * noise[name] for name in noise})
    total, history = run_episode(snapshot, actor, trial.seed)
    spent = time.process_time() - started
    return Episode(total, len(history), history.sum(0), (history**2).sum(0), spent)


def run_episode(
    snapshot: Snapshot, actor: Actor, seed: tuple[int, ...]
) -> tuple[float, np.ndarray]:
    """The return, and what the actor saw."""
    environment = open_environment(snapshot.environment)
    low, high = environment.action_space.low, environment.action_space.high
    observation, _ = environment.reset(seed=int(np.random.SeedSequence(seed).generate_state(1)[0]))
    total = 0.0
    seen = []
    for _ in range(snapshot.horizon):
        seen.append(observation)
        action = actor.act(snapshot.normalised(observation))
        observation, reward, ended, truncated, _ = environment.step(action.clip(low, high))
        total += float(reward)
        if ended or truncated:
            break
    return total, np.array(seen, np.float64)
