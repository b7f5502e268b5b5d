"""`Muon(model)`, on Hugging Face's architectures and on PyTorch's own layers."""

import copy
import json
import pickle
import re
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import geobis
from tests.optim.stored.test_checkpoints import saved_and_loaded, tensors
from tests.support import assert_identical

DECODER = {
    **{"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16},
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 1}
MUON, HEAD = "hidden Muon, fixed-norm", "head Adam, whitened"
# For each kind of model, its sizes and what the parameters whose names hold these words must get.
MODELS = {
    "llama": (DECODER, {"_proj": MUON, "embed": "embedding", "lm_head": HEAD, "m.w": "vector"}),
    "gpt2": (
        {"vocab_size": 50, "n_embd": 32, "n_layer": 2, "n_head": 2},
        {
            "c_attn.w": f"{MUON}, split 3",
            "c_fc.w": MUON,
            "wte": "tied Adam, whitened",
            "wpe": "positions",
        },
    ),
    "phi3": (DECODER, {"qkv": rf"{MUON}, split \(32, 16, 16\)", "gate_up": f"{MUON}, split 2"}),
    "mixtral": (
        DECODER | EXPERTS,
        {"gate_up": f"{MUON}, split 2", "down_proj": MUON, "gate.weight": "router"},
    ),
    "gpt_oss": (
        DECODER | EXPERTS,
        {"_bias": "vector", "gate_up_proj ": f"{MUON} fresh", "router.weight": "router"},
    ),
}


def language_model(kind, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind][0] | sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def train(model, optimizer, steps):
    tokens = torch.arange(96).view(4, 24) * 7 % 47 + 1
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step()
    return loss.item()


def got_by(optimizer):
    """Each parameter's group."""
    return {name: group for group in optimizer.param_groups for name in group["param_names"]}


def assert_got(optimizer, expected):
    lines = [" ".join(line.split()) for line in optimizer.summary().splitlines()[1:]]
    for word, outcome in expected.items():
        matching = [line for line in lines if word in line]
        assert matching, word
        assert all(re.search(f" {outcome}", line) for line in matching), matching


def rates(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


@pytest.mark.parametrize("kind", MODELS)
def test_a_transformer_is_sorted_left_as_it_was_and_trained(kind):
    model = language_model(kind)
    before, randomness = copy.deepcopy(model), torch.get_rng_state()
    optimizer = geobis.Muon(model)
    assert_identical([model, torch.get_rng_state()], [before, randomness])
    assert_got(optimizer, MODELS[kind][1])
    counts = re.findall(r"^\S+ +(\d+) ", optimizer.summary(), re.MULTILINE)
    assert sum(map(int, counts)) == len(list(model.parameters()))
    assert train(model, optimizer, 25) < 0.8


def test_a_matrix_grows_to_entries_of_one_over_the_root_of_its_inputs():
    for kind, name, inputs in [
        ("llama", "model.layers.0.mlp.down_proj.weight", 48),
        ("gpt2", "transformer.h.0.mlp.c_proj.weight", 128),
        ("mixtral", "model.layers.0.mlp.experts.down_proj", 48),
        ("gpt_oss", "model.layers.0.mlp.experts.down_proj", 48),
    ]:
        model = language_model(kind)
        optimizer, weight = geobis.Muon(model, 0.2, gain=False), model.get_parameter(name)
        weight.grad = torch.randn_like(weight.detach().zero_())
        for _ in range(7):
            optimizer.step()
        assert weight.detach().square().mean().item() == pytest.approx(1 / inputs, rel=1e-4)


def test_pytorchs_own_layers():
    layers = {
        "stem": nn.Conv2d(3, 32, 3),
        "plain": nn.Conv1d(32, 32, 3),
        "depthwise": nn.Conv2d(32, 32, 3, groups=32),
        "certified": geobis.nn.OrthogonalConv2d(4, 4, 3),
        "attention": nn.MultiheadAttention(32, 2),
        "memory": nn.LSTM(32, 32),
        "normed": nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)),
        "odd": nn.Bilinear(20, 20, 20),
        "frozen": nn.Linear(32, 32).requires_grad_(False),
        "last": nn.Linear(32, 20),
    }
    expected = {
        "stem.w": "stem AdamW",
        "plain.w": MUON,
        "depthwise.w": "thin AdamW",
        "in_proj_w": f"{MUON}, split 3",
        "memory.w": MUON,
        "original1": MUON,
        "odd.w": "unknown AdamW",
        "frozen": "none while frozen",
        "last.w": HEAD,
    }
    model = nn.ModuleDict(layers)
    assert_got(optimizer := geobis.Muon(model), expected)
    assert "Muon, orthogonal" in optimizer.summary()
    before = [each.detach().clone() for each in model.requires_grad_().parameters()]
    for each in model.parameters():
        each.grad = torch.randn_like(each)
    optimizer.step()
    assert not any(map(torch.equal, before, model.parameters()))
    layers["certified"].eval()(torch.randn(1, 4, 6, 6))


def test_a_body_with_no_head_keeps_its_last_matrix_hidden():
    assert_got(geobis.Muon(language_model("llama").model), {"_proj": MUON})


def test_rates_follow_the_steps_the_batch_the_width_and_the_users_own():
    model = language_model("llama")
    usual = torch.tensor(rates(geobis.Muon(model, steps=300)))
    assert usual[0] == 0.048
    assert rates(geobis.Muon(model, steps=3000)) == pytest.approx(usual * 10**-0.4)
    assert rates(geobis.Muon(model, steps=1)) == rates(geobis.Muon(model, steps=150))
    large = geobis.Muon(model, steps=300, batch_tokens=20480)
    assert rates(large) == pytest.approx(usual * 10**0.15)
    assert rates(geobis.Muon(model, 0.012)) == pytest.approx(usual / 4)
    assert set(rates(geobis.Muon(model, 0.01, euclidean_lr=1e-4))) == {0.01, 1e-4}
    wide = nn.Sequential(*(nn.Linear(512, 512, False) for _ in "12"), nn.Linear(512, 20, False))
    assert rates(geobis.Muon(wide, steps=300)) == pytest.approx([0.048 * 4**-0.35, 0.024 / 2])
    assert rates(geobis.Muon(language_model("gpt2"), steps=300))[0] == pytest.approx(0.048 * 0.6)
    momenta = [geobis.Muon(model, steps=steps).defaults["momentum"] for steps in (300, 10**6)]
    assert momenta == [0.9, 0.95]


def test_the_head_can_keep_adamw_or_take_the_users_betas():
    model = language_model("llama")
    assert_got(geobis.Muon(model, whiten_head=False), {"lm_head": "head AdamW"})
    optimizer = geobis.Muon(model, betas=(0.5, 0.9))
    free = (group for group in optimizer.param_groups if group["manifold"] == "euclidean")
    assert {group["betas"] for group in free} == {(0.5, 0.9)}


def test_the_heads_first_beta_is_low_only_for_an_untied_model_and_a_batch_known_to_be_small():
    def beta(kind, tokens):
        optimizer = geobis.Muon(language_model(kind), batch_tokens=tokens)
        return next(group["betas"][0] for group in optimizer.param_groups if group.get("whiten"))

    assert [beta("llama", tokens) for tokens in (64, 16384, 10**6, None)] == [0.2, 0.6, 0.8, 0.6]
    assert beta("gpt2", 64) == 0.6


def test_a_wide_model_has_a_calmer_head_and_vectors():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 10))
    _, vectors, head = geobis.Muon(model, steps=300, batch_tokens=2048).param_groups
    assert [vectors["lr"], head["lr"]] == pytest.approx([0.02, 0.012 / 8**0.5])
    assert head["betas"][0] == 0.6


def test_a_logger_that_reads_the_first_beta_finds_the_momentum():
    hidden = geobis.Muon(language_model("llama"), momentum=0.7).param_groups[0]
    assert hidden["betas"][0] == hidden["momentum"] == 0.7


def test_groups_have_pytorchs_names_and_more_may_be_added_with_names_or_without():
    optimizer = geobis.Muon(model := language_model("llama"), steps=10)
    stored = optimizer.state_dict()["param_groups"]
    assert {name for group in stored for name in group["param_names"]} == set(model.state_dict())
    named, unnamed = nn.Linear(2, 2), nn.Linear(2, 2)
    optimizer.add_param_group({"params": named.named_parameters("new"), "manifold": "euclidean"})
    optimizer.add_param_group({"params": unnamed.parameters(), "manifold": "euclidean"})
    assert optimizer.param_groups[-2]["param_names"] == ["new.weight", "new.bias"]
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": [named.bias], "manifold": "euclidean"})
    # They follow the schedule too: the second of ten steps is the first of nine that fall.
    for factor in (1, 1, 8 / 9):
        before, named.bias.grad = named.bias.detach().clone(), torch.ones(2)
        optimizer.step()
        assert (before - named.bias).tolist() == pytest.approx([3e-3 * factor] * 2, rel=1e-3)


def test_a_network_with_no_normalisation_can_learn_a_large_scale():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(2)), nn.LayerNorm(16))
    optimizer = geobis.Muon(model, steps=300)
    for _ in range(300):
        inputs = torch.randn(32, 16)
        optimizer.zero_grad()
        (loss := (model[:2](inputs) - 10 * inputs).square().mean()).backward()
        optimizer.step()
    assert loss < 0.01


@pytest.mark.parametrize("mark", ["_fsdp_flattened", "ds_id"])
def test_flattened_weights_are_refused(mark):
    setattr((model := nn.Linear(32, 32)).weight, mark, True)
    with pytest.raises(ValueError, match=r"weight: FSDP1 and DeepSpeed.*FSDP2"):
        geobis.Muon(model)


def test_a_trained_model_gets_low_rates_and_still_resumes_to_the_bit():
    model = language_model("llama", hidden_size=144, intermediate_size=288, head_dim=72)
    fresh = rates(optimizer := geobis.Muon(model))
    train(model, optimizer, 6)
    with torch.no_grad():
        for weight in (each for each in model.parameters() if each.ndim == 2):
            weight += weight.std() * torch.randn(len(weight), 1) * torch.randn(weight.shape[1])
    other = geobis.Muon(resumed := copy.deepcopy(model))
    assert rates(other) == rates(geobis.Muon(model, pretrained=True))
    assert rates(other)[0] < fresh[0] / 10
    assert rates(geobis.Muon(model, pretrained=False)) == fresh
    other.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    assert train(resumed, other, 3) == train(model, optimizer, 3)
    assert_identical(resumed, model)
    held = (part for state in optimizer.state.values() for part in state.values())
    adamw = sum(2 * each.numel() + 1 for each in model.parameters())
    assert sum(part.numel() for part in held if torch.is_tensor(part)) <= 1.03 * adamw


@pytest.mark.filterwarnings("ignore:Detected call")
def test_a_state_brings_its_own_groups_also_under_a_scheduler():
    model = language_model("gpt2")
    overrides = {"*.c_attn.weight": {"split": "heads"}, "*.c_fc.weight": {"role": "unknown"}}
    train(model, optimizer := geobis.Muon(model, overrides=overrides), 3)
    other = geobis.Muon(resumed := copy.deepcopy(model))
    assert len(other.param_groups) != len(optimizer.param_groups)
    schedules = [transformers.get_linear_schedule_with_warmup(o, 2, 9) for o in (optimizer, other)]
    other.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    schedules[1].load_state_dict(schedules[0].state_dict())
    for schedule in schedules:
        schedule.step()
    assert train(resumed, other, 3) == train(model, optimizer, 3)
    assert_identical(resumed, model)


@pytest.mark.parametrize("pickled", [False, True])
def test_a_run_that_was_stored_in_format_4_goes_on_with_no_jump(pickled):
    # This stands for what users have stored. Never regenerate it.
    text = Path(__file__).with_name("muon_format_4.json").read_text()
    stored = json.loads(text, object_hook=tensors)
    layers = nn.Embedding(12, 16), nn.Flatten(), nn.Linear(32, 16), nn.GELU(), nn.Linear(16, 12)
    (model := nn.Sequential(*layers)).load_state_dict(stored["weights"])
    optimizer, groups = geobis.Muon(model, steps=1000), stored["optimizer"]["param_groups"]
    states = list(stored["optimizer"]["state"].values())
    if pickled:
        live = zip(groups, optimizer.param_groups, strict=True)
        optimizer.param_groups = [{**old, "params": new["params"]} for old, new in live]
        weights = (each for group in optimizer.param_groups for each in group["params"])
        optimizer.state.update(zip(weights, states, strict=True))
        model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    else:
        optimizer.load_state_dict({"state": dict(enumerate(states)), "param_groups": groups})
    pairs = torch.cartesian_prod(torch.arange(12), torch.arange(12))
    for theirs in stored["next_losses"]:
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(pairs), pairs.prod(1) % 12)).backward()
        optimizer.step()
        assert loss.item() < 1.15 * theirs
    assert_got(optimizer, {"4.weight": "head AdamW", "2.weight": MUON})


def test_wrappers_and_the_meta_device_change_nothing():
    expected = geobis.Muon(model := language_model("phi3")).summary()
    assert geobis.Muon(torch.compile(model)).summary() == expected
    assert pickle.loads(pickle.dumps(geobis.Muon(model))).summary() == expected
    assert geobis.Muon(model.to("meta")).summary() == expected


def test_parameters_keep_their_own_defaults_and_old_pickles_their_class():
    (group,) = geobis.Muon(nn.ParameterList([torch.eye(3)])).param_groups
    expected = {"lr": 0.04, "momentum": 0.95, "betas": (0.9, 0.999), "manifold": "orthogonal"}
    assert {key: group[key] for key in expected} == expected
    assert pickle.loads(b"cgeobis.optim.rules.muon\nMuon\n.") is geobis.Muon


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        (nn.Linear(2, 2), {"steps": 0}, "steps=0"),
        (nn.Linear(2, 2), {"batch_tokens": 0.5}, "batch_tokens=0.5"),
        (nn.Linear(2, 2), {"lr": -1}, "lr=-1"),
        (nn.Linear(2, 2), {"pretrained": "yes"}, "pretrained='yes'"),
        (nn.Linear(2, 2), {"manifold": "sphere"}, "manifold.*param_groups"),
        (nn.LazyLinear(2), {}, "weight is lazy"),
        (nn.Linear(2, 2).parameters(), {"steps": 10}, "steps.*model itself"),
    ],
)
def test_bad_input_is_refused(params, options, message):
    with pytest.raises(ValueError, match=message):
        geobis.Muon(params, **options)
