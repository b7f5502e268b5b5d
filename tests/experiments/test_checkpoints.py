import os

import pytest
import torch

from geobis.experiments import checkpoints
from geobis.experiments.records import read_records

SETTINGS = {
    "sampled": 'task = "mlp"\ndesign = "bernoulli"\nbudget = 9\nstatistics = true',
    "two optimizers": 'task = "copy"\noptimizer = "sgd-adam"\nhidden = 8\ndelay = 2',
    "a peer that draws": 'task = "mlp"\noptimizer = "rsdm"\nmomentum = 0.9\nlr = 0.3',
    "a parametrisation": 'task = "mlp"\noptimizer = "parametrization"',
    "geoopt": 'task = "mlp"\noptimizer = "geoopt"',
    "evolution": 'task = "rl"\nhidden = 4\nhorizon = 5\ndirections = 2\nepisodes = 1',
}


@pytest.fixture
def interrupted(command, monkeypatch, tmp_path):
    """Stop a run of six steps while it saves for the second time. Return how to go on."""

    def start(settings):
        config = tmp_path / "run.toml"
        config.write_text(f"version = 1\n[settings]\nsteps = 6\nevaluate_every = 2\n{settings}")
        saves = []

        def stop_the_second(descriptor):
            saves.append(descriptor)
            if len(saves) == 2:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(checkpoints, "INTERVAL", 0)
            patch.setattr(os, "fsync", stop_the_second)
            command("reproduce", config, "--output", tmp_path / "stopped", fails=True)
        (saved,) = tmp_path.rglob("*.checkpoint")
        return saved, ("reproduce", config, "--output", tmp_path / "stopped")

    return start


def untimed(record):
    clocks = {"curve": {"__all__": {"seconds", "cpu_seconds"}}, "optimizer_seconds": True}
    return record.result.model_dump(exclude=clocks)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_run_goes_on_from_its_checkpoint_to_the_same_bits(command, interrupted, tmp_path, name):
    saved, again = interrupted(SETTINGS[name])
    before = torch.load(saved)["curve"]
    command(*again)
    command(*again[:-1], tmp_path / "whole")
    (resumed,), (whole,) = (read_records(tmp_path / each) for each in ("stopped", "whole"))
    assert untimed(resumed) == untimed(whole)
    # No second run would take the very same time.
    assert resumed.result.curve[1].seconds == before[1]["seconds"]
    assert resumed.result.curve[2].seconds > before[1]["seconds"]
    assert not saved.exists()


def test_a_damaged_checkpoint_is_named_and_kept(command, interrupted):
    saved, again = interrupted(SETTINGS["sampled"])
    saved.write_bytes(saved.read_bytes()[:100])
    assert f"{saved} is not a checkpoint of version 1" in command(*again, fails=True)
    assert saved.exists()
