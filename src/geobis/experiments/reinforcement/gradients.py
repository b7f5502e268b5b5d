"""How much of a gradient survives its way back through a recurrent policy."""

import numpy as np

from geobis.experiments.reinforcement.policies import Actor
from geobis.experiments.reinforcement.rollouts import Snapshot, run_episode

LONGEST_LAG = 100


def gradient_norms(snapshot: Snapshot, seed: tuple[int, ...]) -> list[float]:
    """‖∂h_T/∂h_(T−k)‖ over the identity's norm, for k = 1, 2, … back from an episode's end.

    The observations are held as they were, since an environment has no derivative.
    """
    _, observations = run_episode(snapshot, Actor(snapshot.weights), seed)
    actor = Actor(snapshot.weights)
    states = []
    for observation in observations:
        actor.act(snapshot.normalised(observation))
        states.append(actor.state.astype(np.float64))
    jacobian = np.eye(size := len(actor.state))
    norms = []
    for state in states[::-1][:LONGEST_LAG]:
        jacobian = jacobian * (1 - state**2) @ snapshot.weights["recurrent"]
        norms.append(float(np.linalg.norm(jacobian)) / size**0.5)
    return norms
