"""Any optimizer option reaches the optimizer, from a config or from the command line."""

import json
import re
import shutil
from pathlib import Path

import pytest

import geobis
from geobis.experiments.grids import load_runs
from geobis.experiments.records import read_records
from geobis.experiments.reporting.tables import gather_tables


@pytest.fixture
def groups(monkeypatch):
    """The constrained group of each optimizer that steps."""
    seen, step = [], geobis.optim.sampled.step.sampled_step

    def watched(buckets, *arguments):
        seen.append(buckets[0].options)
        return step(buckets, *arguments)

    monkeypatch.setattr(geobis.optim.sampled.step, "sampled_step", watched)
    return seen


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("mlp --set options.memory=0 --set options.betas=[0.5,0.9]", {"betas": (0.5, 0.9)}),
        ("mlp --set options={scores='proxy'} --set options.floor=0.01", {"scores": "proxy"}),
        ("mlp --set options.radius=3 --set options.split=2", {"radius": 3, "split": 2}),
        ("mlp --optimizer muon --set options.manifold=sphere", {"manifold": "sphere"}),
        ("mlp --budget scheduled --set options.costs=[3,1]", {"costs": (3, 1)}),
        ("rl --set hidden=8 --set horizon=5 --set options.memory=0.5", {"memory": 0.5}),
    ],
)
def test_an_option_reaches_the_step(command, groups, arguments, expected):
    output = command("train", *arguments.split(), "--steps", 2)
    assert {key: groups[-1][key] for key in expected} == expected
    assert float(re.search(r"constraint error (\S+)", output)[1]) < 1e-5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mlp --set memory=0", "Did you mean 'options.memory'"),
        ("mlp --set options.memroy=0", "Did you mean 'memory'"),
        ("mlp --set options.memory=2", "memory=2 is out of range"),
        ("mlp --set options.lr=1", "Give it as 'lr'"),
        ("mlp --set options=3", "'options' is 3"),
        ("mlp --set options.manifold=sfere", "Did you mean 'sphere'"),
        ("mlp --optimizer pogo --set options.memory=0", "'options' do not fit 'pogo'"),
        ("mlp --budget scheduled --design uniform", "'budget' is 'scheduled'"),
        ("rl --set policy=affine --set options.memory=0", "'options' do not fit 'affine'"),
    ],
)
def test_a_bad_option_gets_a_message(command, arguments, message):
    assert message in command("train", *arguments.split(), fails=True)


def test_options_merge_one_by_one_and_a_list_of_tables_is_an_axis(tmp_path):
    (config := tmp_path / "merged.toml").write_text(
        """version = 1
[settings]
task = "mlp"
options = { memory = 0, betas = [0.5, 0.9] }
[quick]
options.memory = 0.5
[[rows]]
options = [{ gain = true }, { memory = 0.9 }]
"""
    )
    runs = load_runs(str(config), "quick", {"options": {"eps": 1.0}})
    shared = {"betas": [0.5, 0.9], "eps": 1.0}
    expected = [{**shared, "memory": 0.5, "gain": True}, {**shared, "memory": 0.9}]
    assert [run.settings.options for run in runs] == expected


def test_a_schedule_measures_its_costs_and_records_its_choice(command, config, tmp_path):
    config.write_text('version = 1\n[settings]\ntask = "mlp"\nsteps = 3\nbudget = "scheduled"')
    command("reproduce", config, "--output", tmp_path)
    (record,) = read_records(tmp_path)
    assert 0 < record.result.scheduled_share <= 1
    assert f"{record.result.scheduled_share:.2%}" in command("report", tmp_path)


def test_a_record_of_the_first_release_resumes_and_shares_its_row(command, config, tmp_path):
    stored = Path(__file__).with_name("record_1.json")
    (folder := tmp_path / "small-quick").mkdir()
    shutil.copy(stored, folder / "71f089a95da37c78.json")
    output = command("reproduce", config, "--quick", "--output", tmp_path, "--set", "seed=[0,1]")
    assert re.findall(r"(.*): already done", output) == ["Full gradient, seed=0"]
    (table,) = gather_tables(read_records(tmp_path))
    assert [len(row.results) for row in table.rows] == [2] * 5
    first = json.loads(stored.read_text())["result"]["curve"][-1]["score"]
    assert table.rows[0].results[table.rows[0].seeds.index(0)].final.score == first
