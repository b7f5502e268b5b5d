import pytest

from geobis.experiments.errors import InputError
from geobis.experiments.grids import bundled, load_runs
from geobis.experiments.settings import Supervised
from geobis.experiments.supervised.training import warm_up


@pytest.mark.parametrize("name", bundled())
def test_the_library_accepts_every_bundled_row(name):
    assert load_runs(name, "full") != load_runs(name, "quick")
    for run in load_runs(name, "quick", {"seed": 0}):
        if isinstance(run.settings, Supervised):
            settings = run.settings.model_copy(update={"data": "digits"})
            warm_up(settings, None, steps=0)


@pytest.mark.parametrize("task", ["copy", "adding", "psmnist", "adapter"])
def test_the_papers_tables_have_all_their_rows(task):
    rows = [(r.settings.design, r.settings.budget) for r in load_runs(f"geobis-{task}", "quick")]
    budgets, frozen = ([8], []) if task == "psmnist" else ([4, 8, 16], [("matching", None)])
    sampled = [(design, budget) for design in ("bernoulli", "uniform") for budget in budgets]
    assert rows == [("dense", None), *sampled, *frozen]


def test_the_full_scale_has_the_slides_environment_sizes_and_periods():
    runs = [run.settings for run in load_runs("slides-rl", "full")]
    assert {run.environment for run in runs} == {"Humanoid-v5"}
    assert {(run.hidden, run.period) for run in runs if run.policy == "reorthogonalized"} == {
        (hidden, period) for hidden in (200, 400) for period in (4, 5, 8, 10, 20)
    }


def test_a_config_saved_on_windows_reads_the_same(config):
    expected = load_runs(str(config), "quick")
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_runs(str(config), "quick") == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("statistics", "statistic", "Unknown key 'statistic'. Did you mean 'statistics'"),
        ("lr = 1e-4", 'lr = "1e-4"', "'lr' is '1e-4'"),
        ("lr = 1e-4", "lr = nan", "'lr' is nan"),
        ("steps = 2", "steps = 0", "'steps' is 0"),
        ("steps = 3", "stpes = 3", "Unknown key 'stpes'"),
        ("steps = 2", "delay = 5", "Unknown key 'delay'"),
        ("[4, 16]", "[]", "'budget' is an empty list"),
        ("[4, 16]", '"sheduled"', "a valid integer, or a valid number, or 'scheduled'"),
        ("[quick]", "[quik]", "Did you mean 'quick'"),
        ("version = 1", "version = 2", "'version' is 2"),
        ("version = 1", "", "missing key 'version'"),
        ('"mlp"', '"mpl"', "'task' must be one of"),
        ('"mlp"', "mlp", "line 3"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(config, old, new, message):
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(InputError, match=f"small.toml.*{message}"):
        load_runs(str(config), "quick")
