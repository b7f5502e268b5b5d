import copy
import io
import json
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from geobis.optim.options import OPTIONAL
from geobis.optim.planning import plans
from geobis.optim.sampled import schedule
from tests.covering import pairs
from tests.support import DESIGNS, assert_identical, build, train

VARIANTS = [
    *({"design": design} for design in DESIGNS),
    {"scores": "proxy"},
    {"budget": "scheduled", "costs": (3.0, 1.0)},
    {"share_budget": True},
    {"manifold": "isospectral", "side": "both", "design": "partition"},
    {"manifold": "sphere", "budget": 2},
]


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pairs(optimizer=[geobis.SGD, geobis.Adam], dtype=[torch.float32, torch.bfloat16], options=VARIANTS)
def test_save_load_continue_is_bit_identical(options, optimizer, dtype):
    model, stepper = build(optimizer, dtype, **options)
    train(model, stepper, range(3))
    weights, state = saved_and_loaded([model.state_dict(), stepper.state_dict()])
    resumed, fresh = build(optimizer, dtype, **options, lr=0.5, seed=9)
    resumed.load_state_dict(weights)
    fresh.load_state_dict(state)
    assert_identical(train(resumed, fresh, range(3, 11)), train(model, stepper, range(3, 11)))
    assert_identical(fresh, stepper)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("design", DESIGNS)
def test_copies_go_on_as_the_original(design, clone):
    original = build(design=design)
    train(*original, range(2))
    twin = clone(original)
    assert_identical(train(*twin, range(2, 5)), train(*original, range(2, 5)))


@pytest.mark.parametrize(
    ("module", "name"), [("optim.optimizers", "Adam"), ("optim.lbfgs.optimizer", "LBFGS")]
)
def test_a_pickle_finds_an_optimizer_where_it_once_lay(module, name):
    assert pickle.loads(f"cgeobis.{module}\n{name}\n.".encode()) is getattr(geobis, name)


def test_a_loaded_state_shares_no_memory_with_its_source():
    model, optimizer = build()
    train(model, optimizer, range(2))
    before, other = copy.deepcopy(optimizer.state_dict()), build()
    other[1].load_state_dict(optimizer.state_dict())
    train(*other, range(2))
    assert_identical(optimizer.state_dict(), before)


def test_a_checkpoint_outlives_a_change_of_defaults(monkeypatch):
    model, optimizer = build()
    train(model, optimizer, range(2))
    monkeypatch.setattr(plans, "LARGEST_DENSE", 2)
    monkeypatch.setattr(plans, "WIDEST_THIN", 2)
    resumed, fresh = build()
    assert fresh.param_groups[0]["plans"] != optimizer.param_groups[0]["plans"]
    resumed.load_state_dict(model.state_dict())
    fresh.load_state_dict(optimizer.state_dict())
    assert_identical(train(resumed, fresh, range(3)), train(model, optimizer, range(3)))


def other_shapes():
    groups = geobis.param_groups(
        build()[0], orthogonal=["square.weight", "tall.weight", "wide.weight"]
    )
    groups[0]["params"][1] = nn.Parameter(torch.eye(9, 14))
    return geobis.Adam(groups).state_dict()


def future_format():
    state = build()[1].state_dict()
    state["param_groups"][0]["format_version"] = 99
    return state


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (other_shapes, r"tall.weight has shape \(14, 9\).*\(9, 14\)"),
        (lambda: build(manifold="isospectral")[1].state_dict(), "manifold='isospectral'"),
        (future_format, "format_version 99.*Upgrade"),
        (lambda: build(geobis.SGD)[1].state_dict(), "saved by geobis.SGD"),
        (lambda: torch.optim.Adam(build()[0].parameters()).state_dict(), "no format_version"),
        (lambda: build()[0].state_dict(), "no format_version"),
        (lambda: geobis.Adam([nn.Parameter(torch.eye(3))]).state_dict(), r"groups of \[1\]"),
    ],
)
def test_a_foreign_state_is_refused_with_nothing_changed(state, message):
    model, optimizer = build()
    train(model, optimizer, range(2))
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(state())
    assert_identical(optimizer.state_dict(), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_goes_on_from_weights_loaded_under_a_live_optimizer(dtype):
    model, optimizer = build(dtype=dtype, lr=1e-5)
    train(model, optimizer, range(3))
    loaded = {name: -value for name, value in model.state_dict().items()}
    model.load_state_dict(loaded)
    assert_close(dict(train(model, optimizer, [3]).state_dict()), loaded, atol=0.01, rtol=0)


def test_reloading_the_same_weights_keeps_the_master_copy():
    runs = build(dtype=torch.bfloat16), build(dtype=torch.bfloat16)
    for model, optimizer in runs:
        train(model, optimizer, range(3))
    runs[0][0].load_state_dict(runs[1][0].state_dict())
    for model, optimizer in runs:
        train(model, optimizer, range(3))
    assert_identical(runs[0][1], runs[1][1])


def tensors(value):
    return (
        torch.tensor(value["tensor"], dtype=getattr(torch, value["dtype"]))
        if "tensor" in value
        else value
    )


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=f"{path.stem}-{case['name']}")
        for path in sorted(Path(__file__).parent.glob("format_*.json"))
        for case in json.loads(path.read_text(), object_hook=tensors)
    ],
)
def test_every_stored_format_loads_and_continues(case, monkeypatch):
    # These stand for what users have stored. Never regenerate them.
    if case["param_groups"][0]["format_version"] == 1:
        # The schedule's estimates are no part of the format, so take its budget from those stored.
        monkeypatch.setattr(schedule, "SMOOTHING", 1.0)
    weights = [nn.Parameter(weight.clone()) for weight in case["weights"]]
    optimizer = getattr(geobis, case["optimizer"])(
        [
            {
                "params": [weight],
                "manifold": group["manifold"],
                "side": group["side"] if group["manifold"] == "isospectral" else "input",
                **{key: group[key] for key in ("shape", *OPTIONAL) if key in group},
            }
            for weight, group in zip(weights, case["param_groups"], strict=True)
        ]
    )
    optimizer.load_state_dict(
        {"state": dict(enumerate(case["state"])), "param_groups": case["param_groups"]}
    )
    # The whiteners of version 4 are no part of today's step.
    states = [{k: v for k, v in own.items() if "whitener" not in k} for own in case["state"]]
    assert_identical([optimizer.state[weight] for weight in weights], states)
    for weight in weights:
        weight.grad = torch.arange(weight.numel()).sin().view_as(weight).to(weight.dtype)
    optimizer.step()
    for weight, start, end, group in zip(
        weights, case["weights"], case["next_weights"], case["param_groups"], strict=True
    ):
        rotated = group["manifold"] in ("orthogonal", "isospectral")
        if rotated and case["optimizer"] == "Adam" and group["format_version"] < 3:
            # The stored step let the new gradient's normal part into the divisor. After two steps
            # that gradient is a third of it.
            share = 0.5 if case["state"][0]["step"] == 2 else 0.1
            assert (weight - end).norm() <= share * (end - start).norm()
        elif "whiteners" in optimizer.state[weight]:
            # Another whitening of the same momentum, by as long a step.
            ours, theirs = (weight.detach() - start).flatten(), (end - start).flatten()
            assert ours.norm().item() == pytest.approx(theirs.norm().item(), rel=0.02)
            assert torch.cosine_similarity(ours, theirs, 0) > 0.6
        elif case["optimizer"] == "Muon" and group["manifold"] == "sphere":
            # The stored step also projected the momentum, which fed the weight to the sign.
            assert (weight - end).norm() <= 0.1 * (end - start).norm()
        else:
            assert_close(weight.detach(), end)
    groups = optimizer.state_dict()["param_groups"]
    assert {group["format_version"] for group in groups} == {5}
    for group, stored in zip(groups, case["param_groups"], strict=True):
        assert group.get("memory", 0) == stored.get("memory", 0)


@pytest.mark.parametrize("pickled", [False, True])
def test_keys_that_were_the_users_own_in_format_4_are_kept_under_other_names(pickled):
    old, expected = (build(manifold="lorentz") for _ in "12")
    for run in (old, expected):
        train(*run, range(3))
    saved = old[1].state_dict()
    groups = old[1].param_groups if pickled else saved["param_groups"]
    groups[0].update(format_version=4, dim=768, split="train", curvature=-1)
    if pickled:
        old = pickle.loads(pickle.dumps(old))
    else:
        old[1].load_state_dict(saved)
    assert_identical(train(*old, range(3, 6)), train(*expected, range(3, 6)))
    assert old[1].param_groups[0].items() >= {"own_dim": 768, "own_split": "train"}.items()


def test_an_optimizer_pickled_in_format_1_goes_on_and_takes_new_groups():
    old, expected = build(memory=0.0), build(memory=0.0)
    for group in (old[1].defaults, *old[1].param_groups):
        del group["memory"]
    for group in old[1].param_groups:
        group["format_version"] = 1
    loaded, expected = pickle.loads(pickle.dumps([old, expected]))
    for _, optimizer in (loaded, expected):
        optimizer.add_param_group({"params": [nn.Parameter(torch.eye(3))]})
    assert_identical(train(*loaded, range(20)), train(*expected, range(20)))
    assert_identical(loaded[1], expected[1])


@pytest.mark.parametrize("optimizer", [geobis.SGD, geobis.Adam])
@pytest.mark.parametrize("options", [{}, {"cell_size": 3}, {"scores": "proxy"}], ids=str)
def test_the_state_follows_a_model_that_is_cast_in_a_run(optimizer, options):
    cast, expected = build(optimizer, **options), build(optimizer, **options)
    train(*cast, range(3)).double()
    assert_close(
        train(*cast, range(3, 10)).float().state_dict(), train(*expected, range(10)).state_dict()
    )


def without(state, *path):
    for key in path[:-1]:
        state = state[key]
    del state[path[-1]]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: without(s, "state"), "lacks state"),
        (lambda s: without(s, "param_groups", 0, "lr"), "lacks lr"),
        (lambda s: without(s, "param_groups", 0, "manifold"), "lacks manifold"),
        (lambda s: without(s, "param_groups", 1, "planned_options"), "lacks planned_options"),
        (lambda s: without(s, "param_groups", 0, "plans", 0, 0, "design"), "damaged.*design"),
        (lambda s: without(s, "state", 0, "momentum"), "lacks the momentum of square.weight"),
        (lambda s: without(s, "state", 1, "step"), "lacks the step of tall.weight"),
        (lambda s: without(s, "state", 3, "exp_avg_sq"), "lacks the exp_avg_sq of square.bias"),
        (lambda s: s.update(state={str(k): v for k, v in s["state"].items()}), "the state '0'"),
        (lambda s: s.update(state=None), "damaged"),
        (lambda s: s["state"].update({0: [1]}), "damaged"),
        (lambda s: s["state"][0].update(step=-3), "step of square.weight is -3"),
        (lambda s: s["state"][0].update(momentum=None), "square.weight.*momentum is no tensor"),
        (lambda s: s["state"][0].update(pace=torch.ones(7)), r"square.weight.*pace.*\(7,\)"),
        (lambda s: s["state"][2]["momentum"].fill_(torch.nan), "wide.weight holds a NaN"),
        (lambda s: s["param_groups"][0]["plans"][0][0].update(cell_size=0), "is no plan"),
        (lambda s: s["state"][0]["momentum"].fill_(torch.inf), "square.weight holds.*infinity"),
        (lambda s: s["state"][3]["exp_avg_sq"].neg_(), "exp_avg_sq of square.bias is negative"),
        (lambda s: s["state"][0].update(gradient_rms=torch.ones(1, 1)), "gradient_rms has shape"),
        (lambda s: s["param_groups"][0].update(betas=(2, 2)), "betas=2"),
    ],
)
def test_a_damaged_state_is_refused_with_nothing_changed(damage, message):
    model, optimizer = build()
    train(model, optimizer, range(2))
    before, damaged = (copy.deepcopy(optimizer.state_dict()) for _ in "12")
    damage(damaged)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(damaged)
    assert_identical(optimizer.state_dict(), before)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_a_model_cast_up_from_half_precision_gets_its_masters(half):
    model, optimizer = build(dtype=half)
    train(model, optimizer, range(3))
    masters = [optimizer.state[parameter]["master"] for parameter in model.parameters()]
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    train(model.float(), optimizer, [3])
    assert_identical([parameter.detach() for parameter in model.parameters()], masters)
    assert not any("master" in state for state in optimizer.state.values())


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_a_cast_from_bfloat16_leaves_no_error_of_that_type(dtype, steps):
    model, optimizer = build(dtype=torch.bfloat16)
    train(train(model, optimizer, range(steps)).to(dtype), optimizer, [2])
    assert geobis.constraint_error(model.tall.weight) < max(2 * torch.finfo(dtype).eps, 1e-6)


def test_a_users_own_state_is_left_alone_and_loads():
    model, optimizer = build()
    own = {"count": torch.tensor(2**40 + 1), "slow": torch.ones(2, dtype=torch.complex64)}
    optimizer.state[model.tall.weight].update(copy.deepcopy(own))
    optimizer.state["epoch"] = 3
    for _ in "12":
        optimizer.load_state_dict(optimizer.state_dict())
        train(model, optimizer, [0])
    assert_identical({key: optimizer.state[model.tall.weight][key] for key in own}, own)
    assert optimizer.state["epoch"] == 3


def test_an_old_state_of_a_grouped_convolution_goes_on_as_one_matrix():
    def start(orthogonal):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(8, 8, 1, groups=2), nn.Conv1d(8, 8, 1))
        return model, geobis.Adam(geobis.param_groups(model, orthogonal=orthogonal))

    def go_on(model, optimizer):
        model(torch.ones(8, 3)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return model

    old, new = start({"*.weight": {"shape": (8, -1)}}), start(["*.weight"])
    new[0].load_state_dict(go_on(*old).state_dict())
    saved = saved_and_loaded(old[1].state_dict())
    for group in saved["param_groups"]:
        group["format_version"] = 2
    with pytest.warns(UserWarning, match="grouped convolution 0.weight"):
        new[1].load_state_dict(saved)
    assert_identical(go_on(*new), go_on(*old))
    with pytest.warns(UserWarning, match="grouped convolution 0.weight"):
        start(["*.weight"])[1].load_state_dict(new[1].state_dict())
