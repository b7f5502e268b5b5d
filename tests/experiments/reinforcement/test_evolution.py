import numpy as np
import pytest
import torch

from geobis.experiments.reinforcement.evolution import estimate_gradient, evolve
from geobis.experiments.reinforcement.gradients import gradient_norms
from geobis.experiments.reinforcement.policies import Actor, build_optimizer, build_policy
from geobis.experiments.reinforcement.rollouts import Snapshot, Trial, draw_noise, play, run_episode
from geobis.experiments.settings import Evolution

SMALL = {"hidden": 8, "steps": 4, "directions": 2, "horizon": 10, "episodes": 1}


def test_the_estimate_points_against_the_gradient_of_the_reward():
    weights, slope = {"readout": np.zeros(4, np.float32)}, np.array([1.0, -2, 0, 2])
    seeds = [(0, 1, index) for index in range(1000)]
    gains = np.array([draw_noise(weights, seed)["readout"] @ slope for seed in seeds])
    estimate = estimate_gradient(weights, seeds, np.stack([gains, -gains], 1))["readout"]
    np.testing.assert_allclose(estimate, -slope / 3, atol=0.12)


def test_equal_rewards_give_a_zero_gradient():
    estimate = estimate_gradient({"readout": np.zeros(4, np.float32)}, [(0,)], np.ones((1, 2)))
    assert not estimate["readout"].any()


@pytest.mark.parametrize(
    ("policy", "period", "orthogonal"),
    [
        ("vanilla", 2, False),
        ("reorthogonalized", 2, True),
        ("reorthogonalized", 3, False),
        ("exact", 3, True),
        ("stochastic", 3, True),
    ],
)
def test_which_policies_end_orthogonal(policy, period, orthogonal):
    result = evolve(Evolution(policy=policy, period=period, **SMALL))
    assert (result.constraint_error < 1e-5) == orthogonal


def test_a_stochastic_step_is_about_as_long_as_an_exact_one():
    def length(kind):
        settings = Evolution(policy=kind, hidden=64, lr=1e-3)
        policy = build_policy(settings, 3, 2)
        start = policy["recurrent"].detach().clone()
        for parameter in policy.values():
            parameter.grad = torch.randn_like(parameter)
        build_optimizer(settings, policy).step()
        return (policy["recurrent"].detach() - start).norm()

    assert 0.5 < length("stochastic") / length("exact") < 2


def test_a_policy_learns_to_swim():
    settings = Evolution(policy="affine", steps=10, directions=4, horizon=40, lr=0.05, episodes=2)
    result = evolve(settings)
    assert result.final.score > result.curve[0].score + 5


def test_workers_do_not_change_the_result():
    settings = Evolution(**SMALL)
    assert evolve(settings, workers=2).final.score == evolve(settings).final.score


def test_gradient_norms_are_those_of_autograd():
    policy = build_policy(Evolution(policy="vanilla", hidden=6), 3, 1)
    weights = {name: weight.detach().numpy() for name, weight in policy.items()}
    snapshot = Snapshot("Pendulum-v1", 7, weights, np.zeros(3), np.full(3, 4.0))
    seen = torch.tensor(run_episode(snapshot, Actor(weights), (0,))[1] / 4).float()

    def after(state, observations):
        for observation in observations:
            state = (policy["recurrent"] @ state + policy["embedding"] @ observation).tanh()
        return state

    starts = [after(torch.zeros(6), seen[:-lag]) for lag in range(1, 8)]
    jacobians = [torch.func.jacrev(after)(h, seen[-lag:]) for lag, h in enumerate(starts, 1)]
    expected = [jacobian.norm().item() / 6**0.5 for jacobian in jacobians]
    assert gradient_norms(snapshot, (0,)) == pytest.approx(expected, rel=1e-4)


def test_an_episode_ends_at_the_environments_own_limit():
    policy = build_policy(Evolution(policy="affine"), 3, 1)
    weights = {name: weight.detach().numpy() for name, weight in policy.items()}
    snapshot = Snapshot("Pendulum-v1", 1000, weights, np.zeros(3), np.ones(3))
    assert play(snapshot, [Trial((0,), 0.0)])[0].steps == 200
