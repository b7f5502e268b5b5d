from typing import get_args

import pytest
import torch

from geobis.experiments.settings import MLP, Adapter, Copy, Deep, OptimizerName
from geobis.experiments.supervised.optimizers import build_optimizers
from geobis.experiments.supervised.tasks import adding_batch, build_task, copy_batch
from geobis.experiments.supervised.training import take_step, train

OPTIMIZERS = get_args(OptimizerName)
RATES = {
    "muon": 0.04,
    "sgd": 0.3,
    "sgd-adam": 0.3,
    "landing": 0.3,
    "pogo": 0.3,
    "rsdm": 0.6,
    "geoopt": 0.1,
    "geoopt-qr": 0.1,
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_learns_the_digits_and_keeps_its_constraint(optimizer):
    result = train(MLP(optimizer=optimizer, lr=RATES.get(optimizer, 3e-3), steps=200, target=0.9))
    assert result.curve[0].score < 0.3
    assert result.final.score >= 0.9
    assert result.final == result.reaching(0.9)
    assert (result.constraint_error > 1e-2) == optimizer.startswith("unconstrained")


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_has_the_same_start_and_trains_all_of_a_wide_adapter(optimizer):
    settings = Adapter(data="digits", rank=4, optimizer=optimizer)
    task = build_task(settings)
    start = task.model.adapter.weight.detach().clone()
    optimizers = build_optimizers(task.model, settings)
    torch.testing.assert_close(task.model.adapter.weight, start)
    before = [parameter.clone() for parameter in task.model.parameters()]
    take_step(task, task.model, optimizers)
    assert not any(map(torch.equal, before, task.model.parameters()))


def test_the_seed_decides_the_run():
    def scores(seed):
        result = train(MLP(design="matching", seed=seed, steps=10, evaluate_every=4))
        assert [point.step for point in result.curve] == [0, 4, 8, 10]
        return [point.score for point in result.curve]

    assert scores(1) == scores(1) != scores(2)


def test_with_fixed_ends_the_orthogonal_layers_must_do_the_learning():
    keys = {"data": "digits", "hidden": 32, "depth": 4, "fixed_ends": True, "euclidean_lr": 1e-3}
    frozen, trained = (train(Deep(lr=lr, steps=100, **keys)).final.score for lr in (1e-12, 5e-3))
    assert trained > 0.9 > 0.5 > frozen


def test_the_recurrent_network_learns_to_copy():
    assert train(Copy(delay=10, hidden=64, steps=600, target=0.9)).final.score >= 0.9


def test_a_copy_sequence_hides_its_symbols_after_the_start():
    sequences, symbols = copy_batch(5, 20, torch.Generator())
    assert sequences.shape == (20, 25, 9)
    assert sequences[:, :10].argmax(2).equal(symbols)
    assert sequences[0, 10:].nonzero().tolist() == [[4, 8]]
    assert (sequences[:, 10:] == sequences[0, 10:]).all()


def test_an_adding_target_is_the_sum_of_one_marked_number_in_each_half():
    sequences, targets = adding_batch(8, 20, torch.Generator())
    numbers, marks = sequences.unbind(2)
    assert (marks.view(20, 2, 4).sum(2) == 1).all()
    torch.testing.assert_close(targets[:, 0], numbers[marks.bool()].view(20, 2).sum(1))
