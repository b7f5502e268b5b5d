"""The layers on a GPU's path, where a forward pass must not make the host wait."""

import copy

import pytest
import torch
from torch.testing import assert_close

from geobis.nn import OrthogonalConv2d
from tests.kernels.launches import NoWaiting, as_on_a_gpu
from tests.nn.test_convolutions import scrambled

IMAGES = torch.linspace(-1, 1, 200).sin().view(2, 4, 5, 5)


@pytest.fixture
def layer():
    return scrambled(OrthogonalConv2d(4, 4, 3))


@pytest.mark.parametrize(
    ("training", "mode"),
    [
        (True, torch.enable_grad),
        (False, torch.enable_grad),
        (False, torch.no_grad),
        (False, torch.inference_mode),
    ],
)
def test_a_pass_gives_the_same_with_no_wait(monkeypatch, layer, training, mode):
    expected = layer.train(training)(IMAGES)
    as_on_a_gpu(monkeypatch)
    layer.train(training)
    with mode(), NoWaiting():
        outputs = [layer(IMAGES) for _ in range(3)]
    assert_close(outputs, [expected] * 3)


def test_evaluation_follows_every_write(monkeypatch, layer):
    other = scrambled(copy.deepcopy(layer))
    average = copy.deepcopy(layer)
    average.mixer.data.lerp_(other.mixer, 0.05)
    expected = [each.eval()(IMAGES) for each in (other, average)]
    as_on_a_gpu(monkeypatch)
    layer.eval()
    for own, theirs in zip(layer.parameters(), other.parameters(), strict=True):
        own.data.copy_(theirs)
    assert_close(layer(IMAGES), expected[0])
    layer.load_state_dict(average.state_dict())
    assert_close(layer(IMAGES), expected[1])
    with NoWaiting():
        assert_close(layer(IMAGES), expected[1])
    layer.mixer.data *= 2
    assert layer(IMAGES).isnan().all()
    with pytest.raises(RuntimeError, match="its mixer is off"):
        layer.eval()


def test_training_warns_one_pass_late(monkeypatch, layer):
    as_on_a_gpu(monkeypatch)
    layer.mixer.data *= 2
    layer(IMAGES)
    with pytest.warns(RuntimeWarning, match="no longer orthogonal"):
        layer(IMAGES)
