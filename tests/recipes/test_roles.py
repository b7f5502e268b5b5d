"""The roles and splits that `Muon(model)` finds, on whole architectures, and their corrections."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations, prune

import geobis
from tests.recipes.test_muon import got_by, language_model

CAUSAL = "AutoModelForCausalLM"
FALCON = {"new_decoder_architecture": True, "num_kv_heads": 8, "hidden_size": 8192}
# Each at its published size, with its output layers, and the splits that its own code makes.
ARCHITECTURES = [
    ("gpt_neox", CAUSAL, {}, ["lm_head"], {"query_key_value": 3 * 64}),
    ("bloom", CAUSAL, {"hidden_size": 1024, "n_head": 16}, [], {"query_key_value": 3 * 16}),
    ("falcon", CAUSAL, {}, [], {"query_key_value": (4544, 64, 64)}),
    ("falcon", CAUSAL, FALCON | {"num_attention_heads": 128}, [], {"query_key_value": 128 + 16}),
    ("gpt_bigcode", CAUSAL, {}, [], {"c_attn": (768, 64, 64)}),
    (
        "gpt2",
        CAUSAL,
        {"add_cross_attention": True},
        [],
        {".attn.c_attn": 3, "crossattention.c_attn": 2},
    ),
    ("mamba", CAUSAL, {}, [], {"in_proj": 2}),
    (
        "qwen3_5_text",
        CAUSAL,
        {},
        ["lm_head"],
        {"in_proj_qkv": (2048, 2048, 4096), "self_attn.q_proj": 2},
    ),
    ("modernbert", "AutoModelForMaskedLM", {}, [], {"Wqkv": 3, "mlp.Wi": 2}),
    ("roberta", "AutoModelForSequenceClassification", {}, ["classifier.out_proj"], {}),
    ("bert", "AutoModel", {}, [], {}),
    ("clip", "AutoModel", {}, [], {}),
    ("segformer", "AutoModel", {}, [], {}),
    (
        "segformer",
        "AutoModelForSemanticSegmentation",
        {"num_labels": 150},
        ["decode_head.classifier"],
        {},
    ),
    (
        "yolos",
        "AutoModelForObjectDetection",
        {},
        ["class_labels_classifier.layers.2", "bbox_predictor.layers.2"],
        {},
    ),
]


def on_meta(kind, auto="AutoModel", **sizes):
    config = transformers.AutoConfig.for_model(kind, **sizes)
    with torch.device("meta"):
        return getattr(transformers, auto).from_config(config)


def heads_of(model):
    got = got_by(geobis.Muon(model))
    return {name.removesuffix(".weight") for name in got if got[name]["role"] == "head"}


@pytest.mark.parametrize(("kind", "auto", "sizes", "heads", "splits"), ARCHITECTURES)
def test_an_architecture(kind, auto, sizes, heads, splits):
    optimizer = geobis.Muon(on_meta(kind, auto, **sizes))
    got = {name.removesuffix(".weight"): group for name, group in got_by(optimizer).items()}
    assert {name for name in got if got[name]["role"] == "head"} == set(heads)
    for name, group in got.items():
        expected = [split for end, split in splits.items() if name.endswith(end)]
        assert [group.get("split")] == (expected or [None]), name
    assert all(any(name.endswith(end) for name in got) for end in splits)
    assert len(optimizer.summary().splitlines()) < 35


def test_position_tables_get_like_rates_however_they_are_stored():
    groups = [
        group
        for kind in ("vit", "yolos", "clip")
        for name, group in got_by(geobis.Muon(on_meta(kind))).items()
        if "position" in name
    ]
    assert [group["role"] for group in groups] == ["positions"] * 5
    assert max(group["lr"] for group in groups) < 1.3 * min(group["lr"] for group in groups)


def test_output_layers_are_found_in_any_order():
    def body():
        return nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 64))

    layers = {"policy": nn.Linear(64, 18), "body": body(), "value": nn.Linear(64, 1)}
    assert heads_of(nn.ModuleDict(layers)) == {"policy", "value"}
    layers = {"out": nn.Linear(64, 256), "bytes": nn.Embedding(256, 20), "body": body()}
    assert heads_of(nn.ModuleDict(layers)) == {"out"}
    layers = {"out": nn.Linear(32 * 49, 10), "features": nn.Conv2d(16, 32, 3)}
    assert heads_of(nn.ModuleDict(layers)) == {"out"}
    assert heads_of(body()) == {"2"}


def test_it_says_what_it_cannot_tell():
    assert not heads_of(layer := nn.TransformerEncoderLayer(64, 4, 256))
    assert "No output layer was found" in geobis.Muon(layer).summary()
    assert "What is unknown gets AdamW" in geobis.Muon(nn.Bilinear(20, 20, 20)).summary()
    assert "overrides" not in geobis.Muon(language_model("llama")).summary()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.random_unstructured(layer, "weight", 0.3),
    ],
)
def test_a_rescaled_or_pruned_weight_is_still_hidden(wrap):
    torch.manual_seed(0)
    model = nn.Sequential(wrap(nn.Conv1d(16, 32, 3)), nn.Flatten(), wrap(nn.Linear(32, 32)))
    optimizer = geobis.Muon(model.append(nn.Linear(32, 1)), steps=60)
    hidden = [g for g in optimizer.param_groups if g["role"] == "hidden"]
    assert [each.shape for g in hidden for each in g["params"]] == [(32, 16, 3), (32, 32)]
    assert {group["role"] for group in optimizer.param_groups} == {"hidden", "head", "vector"}
    for _ in range(60):
        inputs = torch.randn(64, 16, 3)
        optimizer.zero_grad()
        (loss := (model(inputs)[:, 0] - inputs[:, 0, 0]).square().mean()).backward()
        optimizer.step()
    assert loss < 0.2


def test_interleaved_parts_that_stay_whole_still_move_alike():
    # GPT-OSS's experts have a gate in every other column.
    model = language_model("gpt_oss", hidden_size=64, intermediate_size=64)
    optimizer = geobis.Muon(model)
    weight = model.model.layers[0].mlp.experts.gate_up_proj
    for _ in range(30):
        before = weight.detach().clone()
        weight.grad = torch.randn_like(weight)
        weight.grad[..., ::2] /= 30
        optimizer.step()
    moved = weight.detach() - before
    assert moved[..., ::2].norm() > 0.8 * moved[..., 1::2].norm()


def test_overrides_correct_one_thing_each():
    model = language_model("llama")
    usual = got_by(geobis.Muon(model))
    overrides = {
        "*.0.*.q_proj.weight": {"split": "heads"},
        "*.0.*.up_proj.weight": {"split": [1, 2]},
        "*.1.*.down_proj.weight": {"role": "head"},
        "lm_head.*": {"role": "hidden"},
        "*.1.self_attn.*": {"lr": 1e-3},
        "*.1.*.o_proj.*": {"lr": 2e-3},
        "model.norm.weight": {"lr": 0},
    }
    changed = {
        name.removeprefix("model.").removeprefix("layers.").removesuffix(".weight"): change
        for name, group in got_by(geobis.Muon(model, overrides=overrides)).items()
        if (change := {k: group.get(k) for k in ("role", "lr", "split")})
        != {key: usual[name].get(key) for key in change}
    }
    hidden = {"role": "hidden", "lr": usual["model.layers.0.mlp.up_proj.weight"]["lr"]}
    hidden["split"] = None
    assert changed == {
        "0.self_attn.q_proj": hidden | {"split": 2},
        "0.mlp.up_proj": hidden | {"split": (1, 2)},
        "1.mlp.down_proj": {"role": "head", "lr": usual["lm_head.weight"]["lr"], "split": None},
        "lm_head": hidden,
        **{f"1.self_attn.{part}_proj": hidden | {"lr": 1e-3} for part in "qkv"},
        "1.self_attn.o_proj": hidden | {"lr": 2e-3},
        "norm": {"role": "vector", "lr": 0, "split": None},
    }


def test_overrides_cut_the_outputs_however_they_are_stored_and_can_undo_a_split():
    overrides = {"*.0.attn.c_attn.*": {"split": "heads"}, "*.1.attn.c_attn.*": {"split": None}}
    got = got_by(geobis.Muon(language_model("gpt2"), overrides=overrides))
    first, second = (got[f"transformer.h.{block}.attn.c_attn.weight"] for block in "01")
    assert (first["split"], first["dim"], second.get("split")) == (6, -2, None)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"lm_haed.weight": {"lr": 0.1}}, "in overrides matches no parameter.*'lm_head.weight'"),
        ({"lm_head.weight": {"rol": "head"}}, "'rol'.*Did you mean 'role'"),
        ({"lm_head.weight": {"role": "output"}}, "role='output'.*'head'"),
        ({"lm_head.weight": {"lr": -1}}, "lr=-1"),
        ({"lm_head.weight": {"pretrained": "no"}}, "pretrained='no'"),
        ({"lm_head.weight": {"split": 2}}, "lm_head.weight has the role 'head'"),
        ({"model.norm.weight": {"role": "hidden"}}, "model.norm.weight.*no matrix"),
        ({"*.q_proj.weight": {"split": 5}}, "q_proj.weight: split=5 does not divide"),
        ({"*.q_proj.weight": {"split": "head"}}, "split='head'.*'heads'"),
        ({"lm_head.weight": "head"}, "Give {pattern: {key: value}}"),
    ],
)
def test_a_bad_override_is_refused(overrides, message):
    with pytest.raises(ValueError, match=message):
        geobis.Muon(language_model("llama"), overrides=overrides)
