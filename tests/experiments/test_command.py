import html
import json
import os
import re
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt
from matplotlib.figure import Figure

from geobis.experiments import running
from geobis.experiments.records import read_records

TINY = {
    "mlp": "--data digits",
    "copy": "--set delay=5 --set hidden=16",
    "adding": "--set length=6 --set hidden=16",
    "psmnist": "--data digits --set hidden=16",
    "adapter": "--data digits --design bernoulli --budget 4",
    "deep": "--data digits --set hidden=16 --set depth=2 --set cell_size=r*",
    "thin": "--data digits --set hidden=8",
    "rl": "--set environment=Humanoid-v5 --set hidden=8 --set horizon=5 --set directions=2",
}


@pytest.mark.parametrize("task", TINY)
def test_every_task_trains(command, task):
    output = command("train", task, "--steps", 3, *TINY[task].split())
    found = re.search(r"[\d.%]+ after 3 steps, time .* s, constraint error (\S+)", output)
    assert float(found[1]) < 1e-5


def test_mnist_is_read_from_a_folder(command, data_dir):
    output = command("train", "deep", "--data-dir", data_dir, "--steps", 40, "--set", "depth=2")
    assert "deep on mnist: accuracy 100.00%" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train mpl", "'task' must be one of mlp"),
        ("train mlp --optimizer adamw", "'optimizer' is 'adamw'"),
        ("train mlp --design bernouli", "bernouli"),
        ("train mlp --design bernoulli --budget 0", "budget"),
        ("train mlp --optimizer pogo --design dense", "'pogo' has no 'design'"),
        ("train mlp --set lr", "KEY=VALUE"),
        ("train mlp --set batch_size=5000", "'batch_size' must be at most"),
        ("train mlp --data mnist --data-dir nowhere", "train-images-idx3-ubyte.gz"),
        ("train copy --data mnist", "Unknown key 'data'"),
        ("train rl --set environment=Swimer-v5", "'environment' is 'Swimer-v5'"),
        ("train rl --set environment=CartPole-v1", "real vectors"),
        ("train mlp --lr 1e300", "'lr' is 1e+300"),
        (f"train mlp --steps {10**400}", "'steps' is 1000"),
        (f"train copy --set hidden={10**12}", "'hidden' is 1000"),
        (f"train copy --set delay={2**24} --set batch_size={2**24}", "more memory"),
        ("train mlp --set budget=" + "9" * 5000, "'budget' is"),
        ("reproduce nothing", "geobis-adapter, geobis-adding"),
        ("report nowhere", "nowhere holds no records"),
    ],
    ids=lambda text: text[:50],
)
def test_bad_input_gets_a_message(command, arguments, message):
    assert message in command(*arguments.split(), fails=True)


@pytest.mark.parametrize(
    ("module", "arguments", "extra"),
    [
        ("geobis.experiments.command", "--help", "experiments"),
        ("geoopt", "train mlp --optimizer geoopt", "baselines"),
    ],
)
def test_a_missing_extra_is_named(command, monkeypatch, module, arguments, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install 'geobis[{extra}]'" in command(*arguments.split(), fails=True)


def test_reproduce_and_report_recover_the_inverse_law(command, config, tmp_path):
    command("reproduce", config, "--quick", "--output", tmp_path)
    stored = json.loads(next(tmp_path.glob("small-quick/*.json")).read_text())
    assert (stored["version"], stored["settings"]["seed"]) == (1, 0)
    assert stored["result"]["curve"][-1]["step"] == 2
    assert "torch" in stored["versions"]

    command("report", tmp_path)
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    slopes = [float(slope) for slope in re.findall(r"slope of (\S+)", report)]
    assert slopes == pytest.approx([-1, -1], abs=0.02)
    assert 0.3 < float(re.search(r"GeoBIS, budget=4.*e\+\d+ +\| (\S+)", report)[1]) < 0.7
    assert (tmp_path / re.search(r"\]\((.*)\)", report)[1]).read_bytes().startswith(b"\x89PNG")


def test_an_interrupted_grid_resumes_and_keeps_its_finished_runs(
    command, config, tmp_path, monkeypatch
):
    def interrupt_the_third_write(descriptor):
        if len(list(tmp_path.rglob("*.json"))) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", interrupt_the_third_write)
        command("reproduce", config, "--output", tmp_path, fails=True)
    finished = read_records(tmp_path)
    assert len(finished) == 2

    assert command("reproduce", config, "--output", tmp_path).count("already done") == 2
    records = read_records(tmp_path)
    assert len(records) == 5
    assert all(record in records for record in finished)
    assert "already" not in command("reproduce", config, "--output", tmp_path, "--set", "lr=0.1")


def test_a_long_grid_takes_every_core_and_gives_the_same_results(
    command, config, tmp_path, monkeypatch
):
    command("reproduce", config, "--output", tmp_path / "short")
    monkeypatch.setattr(running, "LONG", 15)
    monkeypatch.setattr(running.torch, "get_num_threads", lambda: 2)
    command("reproduce", config, "--output", tmp_path / "long")
    for short, long in zip(*(read_records(tmp_path / n) for n in ("short", "long")), strict=True):
        assert (short.machine["jobs"], long.machine["jobs"], long.machine["threads"]) == (1, 2, 1)
        assert long.result.second_moment == short.result.second_moment
    assert "Leave one" in command("reproduce", config, "--jobs", 2, "--workers", 2, fails=True)


def test_a_race_is_reported_against_its_first_row_and_its_budget(command, config, tmp_path):
    config.write_text(
        """version = 1
rows = [{ label = "A" }, { label = "B", budget = [0.2, 0.5, 1.0] }, { label = "C", lr = 1e-9 }]
[settings]
task = "mlp"
steps = 20
evaluate_every = 5
lr = 0.01
target = 0.6
seed = [0, 1]
"""
    )
    command("reproduce", config, "--output", tmp_path)
    report = command("report", tmp_path)
    assert len(re.findall(r"\| B, .*\| [\d.]+ \([\d.]+ to [\d.]+\) +\| [\d.]+% ", report)) == 3
    assert re.search(r"\| C .*\| 2 missed", report)


def test_a_damaged_record_is_named(command, config, tmp_path):
    command("reproduce", config, "--output", tmp_path)
    path = next(tmp_path.rglob("*.json"))
    path.write_text(path.read_text()[:50])
    assert path.name in command("report", tmp_path, fails=True)
    assert path.name in command("reproduce", config, "--output", tmp_path, fails=True)


def test_a_mistake_in_the_last_row_or_the_folder_is_found_before_any_training(
    command, config, tmp_path, monkeypatch
):
    monkeypatch.setattr(running, "carry_out", None)
    assert "another --output" in command("reproduce", config, "--output", config, fails=True)
    config.write_text(config.read_text() + '[[rows]]\nlabel = "Last"\ndesign = "bernouli"\n')
    message = command("reproduce", config, "--output", tmp_path, fails=True)
    assert re.match(r"Error: Last: .*Did you mean 'bernoulli'", message)


def test_labels_are_shown_as_they_were_typed(command, config, tmp_path, monkeypatch):
    labels = {"Full gradient": "_first", "GeoBIS": "$5 ^ $6", "Uniform": "*a* <b> [c](d) | e_f"}
    for old, new in labels.items():
        config.write_text(config.read_text().replace(f'"{old}"', f"'{new}'"))
    figures, save = [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda *args, **keys: figures.append(args[0]) or save(*args, **keys)
    )
    command("reproduce", config, "--quick", "--output", tmp_path)
    assert "| $5 ^ $6, budget=4" in command("report", tmp_path)
    legend = [text.get_text() for text in figures[0].axes[0].get_legend().get_texts()]
    assert {name.split(",")[0] for name in legend} == set(labels.values())
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    cells = re.findall(r"<tr>\n<td>(.*?)</td>", MarkdownIt().enable("table").render(report))
    assert list(map(html.unescape, cells)) == legend


@pytest.mark.parametrize("task", ['"adding"\nlength = 4\nhidden = 4', '"mlp"'])
def test_a_run_that_diverges_never_reaches_the_best(command, tmp_path, task):
    config = tmp_path / "wild.toml"
    keys = f'task = {task}\nsteps = 9\noptimizer = "unconstrained"'
    config.write_text(f"version = 1\n[settings]\n{keys}\nlr = 1e30")
    command("reproduce", config, "--output", tmp_path)
    assert re.search(r"\| never +\| nan", command("report", tmp_path))


def test_operations_are_counted_and_timed(command):
    output = command("operations", "--size", 100)
    assert re.search(r"exact +\| 600 in [\d.]+ ms", output)
    assert re.search(r"s = 2 +\| 8 in [\d.]+ ms", output)


def test_two_replicas_train_as_one_process_does(command, tmp_path):
    config = tmp_path / "both.toml"
    config.write_text(
        """version = 1
[settings]
steps = 5
[[rows]]
task = "adding"
length = 6
hidden = 16
design = "partition"
[[rows]]
task = "rl"
hidden = 8
horizon = 5
directions = 3
episodes = 1
"""
    )
    alone = command("reproduce", config, "--output", tmp_path / "one")
    # Only the first replica prints.
    both = torchrun("reproduce", config, "--output", tmp_path / "two")
    assert both.count("mse") == alone.count("mse") > 0
    one, two = (read_records(tmp_path / name) for name in ("one", "two"))
    assert [record.machine["replicas"] for record in two] == [2, 2]
    for alone, shared in zip(one, two, strict=True):
        assert shared.result.final.score != shared.result.curve[0].score
        assert shared.result.final.score == pytest.approx(alone.result.final.score, rel=1e-5)


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    line = [*launcher, *meeting, "-m", "geobis", *map(str, arguments)]
    finished = subprocess.run(line, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout
