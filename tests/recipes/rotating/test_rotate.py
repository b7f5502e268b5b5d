"""`rotate_model` keeps the best candidate, or leaves the model as it was."""

import copy
import itertools
import json
import pydoc_data.topics
from functools import partial

import peft
import pytest
import torch
import transformers
from compressed_tensors.transform import TransformConfig, apply_transform_config
from torch.testing import assert_close

import geobis
from examples import rotate_language_model
from tests.recipes.rotating.models import TOKENS, config_of, decoder, rotated, round_, rounded
from tests.support import assert_identical

UNSEEN = TOKENS.flip(1)


def uneven(**changes):
    """With channels of very different sizes, as in a trained model."""
    model = decoder("llama", **{"tie_word_embeddings": False} | changes)
    for block in model.model.layers:
        block.mlp.up_proj.weight.data[::8] *= 16
        block.mlp.down_proj.weight.data[:, ::8] /= 16
    return model


def error(model, original, **parts):
    return round_(copy.deepcopy(model), **parts)(UNSEEN).logits.dist(original(UNSEEN).logits) ** 2


def test_the_default_serves_weights_and_activations_and_changes_nothing_else():
    model = uneven()
    seeds = torch.get_rng_state()
    found = rotated(model, 60)
    assert found.training
    assert torch.get_rng_state().equal(seeds)
    assert all(each.requires_grad and each.grad is None for each in found.parameters())
    assert_close(found(UNSEEN).logits, model(UNSEEN).logits, atol=1e-4, rtol=0)
    assert error(found, model) < 0.8 * error(model, model)
    for rival in (model, rotated(model, 0)):
        assert error(found, model, activations=True) < 0.8 * error(rival, model, activations=True)


def test_outliers_off_the_axes_need_the_learnt_rotation_and_part_tied_embeddings():
    model = decoder("mistral", tie_word_embeddings=True, vocab_size=384)
    # Each token has an outlier of its own, which no scale can shrink.
    model.model.embed_tokens.weight.data += 4 * torch.eye(48).repeat(8, 1)
    found = rotated(model, 60, bits=8)
    trials = found.rotation_report["trials"]
    assert found.rotation_report["chosen"] == "learnt rotation"
    assert trials["learnt rotation"]["divergence"] < 0.6 * trials["untouched"]["divergence"]
    assert not found.config.tie_word_embeddings


def test_weights_alone_keep_tied_embeddings_tied(tmp_path):
    # A table far larger than the blocks, so that untying must nearly halve the divergence.
    model = uneven(tie_word_embeddings=True, vocab_size=4096)
    found = rotated(model, 10, weight_only=True)
    assert found.rotation_report["chosen"] == "scales for weights"
    found.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert error(loaded, model) < 0.8 * error(model, model)


@pytest.mark.parametrize("options", [{}, {"quantiser": round_}])
def test_weights_that_round_exactly_are_left_untouched(options):
    model = uneven(tie_word_embeddings=True)
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = rounded(layer.weight.data) * (
                1 + 1e-3 * torch.randn_like(layer.weight)
            )
    found = rotated(model, 3, **options)
    assert found.rotation_report["chosen"] == "untouched"
    assert_identical(found, model)
    assert found.config == model.config


def test_the_report_holds_the_figures_of_the_users_quantiser_on_held_out_text(capsys):
    model = uneven()
    found = geobis.rotate_model(copy.deepcopy(model), TOKENS, 3, quantiser=round_, weight_only=True)
    report = found.rotation_report
    assert f"{report['chosen']} " in capsys.readouterr().out
    assert {"untouched", "Hadamard", "learnt rotation"} < set(report["trials"])
    held_out = TOKENS[1::4]
    exact = model(held_out).logits[:, :-1].log_softmax(-1)
    for name, each in (("untouched", model), (report["chosen"], found)):
        output = round_(copy.deepcopy(each))(held_out, labels=held_out)
        gaps = exact - output.logits[:, :-1].log_softmax(-1)
        expected = (exact.exp() * gaps).sum(-1).mean().item(), output.loss.exp().item()
        assert tuple(report["trials"][name].values()) == pytest.approx(expected, rel=0.01)


def test_bfloat16_and_a_tokenizers_padded_batch():
    model = decoder().bfloat16()
    batch = {"input_ids": TOKENS, "attention_mask": TOKENS > 50}
    before = model(TOKENS).logits.float()
    with torch.inference_mode():
        geobis.rotate_model(model, batch, 3, progress=False)
    assert model.rotation_report["chosen"] != "untouched"
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
    assert model(TOKENS).logits.float().dist(before) < 0.03 * before.norm()


@pytest.mark.parametrize("batches", [itertools.repeat(TOKENS), TOKENS[0], TOKENS[0, :2]])
def test_endless_and_tiny_texts_are_taken(batches):
    model = decoder(num_hidden_layers=1)
    found = geobis.rotate_model(copy.deepcopy(model), batches, 1, weight_only=True, progress=False)
    assert_close(found(TOKENS).logits, model(TOKENS).logits, atol=1e-4, rtol=0)


def test_a_shared_config_is_not_edited():
    config = config_of("llama")
    model, other = (transformers.LlamaForCausalLM(config) for _ in range(2))
    geobis.rotate_model(model, TOKENS, 0, down_hadamard=16)
    assert other.config.to_dict() == config_of("llama").to_dict()
    assert model.model.config is model.config
    assert not model.config.tie_word_embeddings


def test_the_down_layers_transform_is_saved_for_compressed_tensors(tmp_path):
    model = uneven()
    found = rotated(model, 3, down_hadamard=32)
    assert found.model.layers[0].mlp.down_proj.down_input
    assert_close(found(TOKENS).logits, model(TOKENS).logits, atol=1e-4, rtol=0)
    found.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    config = TransformConfig.model_validate(saved["transform_config"])
    # As vLLM does: the weights already hold their side.
    for scheme in config.config_groups.values():
        scheme.apply = [each for each in scheme.apply if each.is_online()]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    apply_transform_config(loaded, config)
    assert_close(loaded(TOKENS).logits, model(TOKENS).logits, atol=1e-4, rtol=0)


def steered(dtype):
    model = decoder().to(dtype)
    push = (torch.randn(48) / 50).to(dtype)
    model.model.layers[0].register_forward_hook(lambda _, x, y: y + push)
    return model


def sharing(name):
    model = decoder()
    first, second = (block.mlp.down_proj for block in model.model.layers)
    if name == "weight":
        second.weight = first.weight
    else:
        model.model.layers[1].mlp.down_proj = first
    return model


def adapted():
    model = decoder().bfloat16()
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    return model


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2))


def failing(model):
    if not model.config.tie_word_embeddings:
        raise ValueError("the quantiser's own error")
    round_(model)


@pytest.mark.parametrize(
    ("build", "batches", "options", "message"),
    [
        (gpt2, [TOKENS], {}, "GPT2LMHeadModel of model_type='gpt2'"),
        (lambda: decoder().model, [TOKENS], {}, "LlamaModel"),
        (
            lambda: decoder("stablelm", partial_rotary_factor=1.0),
            [TOKENS],
            {},
            "logits would change",
        ),
        (partial(steered, torch.float32), [TOKENS], {}, "logits would change"),
        (partial(steered, torch.bfloat16), [TOKENS], {}, "logits would change"),
        (partial(sharing, "weight"), [TOKENS], {}, "shares model.layers.0.mlp.down_proj.weight"),
        (partial(sharing, "module"), [TOKENS], {}, "shares model.layers.0.mlp.down_proj.weight"),
        (lambda: rotated(decoder(), 0, down_hadamard=16), [TOKENS], {}, "already has a transform"),
        (adapted, [TOKENS], {}, "merge_and_unload"),
        (
            lambda: rotate_language_model.quantise_(decoder(), "W4A16", 16),
            [TOKENS],
            {},
            "quantised",
        ),
        (decoder, ["some text"], {}, "batches holds a str"),
        (decoder, [], {}, "no two tokens"),
        (decoder, [TOKENS + 9], {}, "ids outside 0 to 383"),
        (decoder, [TOKENS], {"bits": 1}, "bits=1"),
        (decoder, [TOKENS], {"activation_group_size": 0}, "activation_group_size=0"),
        (decoder, [TOKENS], {"down_hadamard": 128}, "at most 64"),
        (partial(decoder, "mixtral"), [TOKENS], {"down_hadamard": 16}, "outside experts"),
        (decoder, [TOKENS], {"quantiser": "int4"}, "is no function"),
        (decoder, [TOKENS], {"quantiser": copy.deepcopy}, "changed nothing"),
        (decoder, [TOKENS], {"quantiser": failing}, "own error"),
    ],
)
def test_what_does_not_fit_is_named_and_the_model_is_untouched(build, batches, options, message):
    model = build()
    state = copy.deepcopy(model.state_dict())
    config = model.config.to_dict()
    with pytest.raises(ValueError, match=message):
        geobis.rotate_model(model, batches, 2, progress=False, **options)
    assert_identical(model.state_dict(), state)
    assert model.config.to_dict() == config


@pytest.mark.parametrize("preset", [None, "W4A16", "W4A8"])
def test_the_command_writes_a_model_that_the_usual_loader_opens(preset, tmp_path):
    uneven().save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    text = tmp_path / "text.txt"
    text.write_text(pydoc_data.topics.topics["while"] * 3, "utf-8-sig")
    words = [str(tmp_path), str(text), str(tmp_path / "new"), "--steps=3"]
    scores = rotate_language_model.main(words + ([f"--quantise={preset}"] if preset else []))
    if not preset:
        assert scores["as saved"] == pytest.approx(scores["original"], rel=1e-4)
        return
    load = transformers.AutoModelForCausalLM.from_pretrained
    exact = load(tmp_path)(UNSEEN).logits
    alone = rotate_language_model.quantise_(load(tmp_path), preset, 16)
    assert 0 < load(tmp_path / "new")(UNSEEN).logits.dist(exact) < alone(UNSEEN).logits.dist(exact)
    sizes = [(each / "model.safetensors").stat().st_size for each in (tmp_path, tmp_path / "new")]
    assert sizes[1] < 0.75 * sizes[0]
