"""`hadamard` and `rotate_model`, on small decoders with outliers."""

import copy
import pydoc_data.topics

import pytest
import torch
import transformers
from torch.testing import assert_close

import geobis
from examples import rotate_language_model
from geobis.recipes.rotating.rounding import SMOOTH_POWER, Format
from tests.support import assert_identical, orthogonality_error

TOKENS = torch.randint(384, (8, 64), generator=torch.Generator().manual_seed(0))
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"num_key_value_heads": 4},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 10},
}


def decoder(family="llama"):
    sizes = {"vocab_size": 384, "hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(family, **sizes | heads | FAMILIES.get(family, {}))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter) / 5
        if "embed" in name:
            parameter.data[:, :3] *= 8
        if "layernorm" in name:
            parameter.data[:3] /= 4
    return model


def rotated(model, steps, **options):
    return geobis.rotate_model(copy.deepcopy(model), [TOKENS], steps, progress=False, **options)


@pytest.mark.parametrize("n", [1, 2, 3, 12, 28, 50, 92, 576, 896])
def test_hadamard_is_orthogonal_and_flat(n):
    matrix = geobis.hadamard(n, dtype=torch.float64)
    assert orthogonality_error(matrix) < 1e-13
    assert matrix.abs().max() * n**0.5 < (2**0.5 if n in (3, 50, 92) else 1) + 1e-12
    assert_close(geobis.hadamard(n), matrix.float())
    assert n < 12 or not geobis.hadamard(n, 1).equal(matrix.float())


def test_the_smooth_peak_is_a_norm_with_its_gradient():
    rows = torch.randn(3, 10, dtype=torch.float64, requires_grad=True)
    expected = torch.stack([part.norm(SMOOTH_POWER, 1) for part in rows.split(4, 1)], 1)
    assert_close(Format(4, 4).noise(rows), (expected / 7) ** 2 / 12)
    assert torch.autograd.gradcheck(Format(4, 4).noise, rows)


@pytest.mark.parametrize("weight_only", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_are_kept_and_saved(family, weight_only, tmp_path):
    model, seeds = decoder(family), torch.get_rng_state()
    found = rotated(model, 3, weight_only=weight_only, group_size=32)
    assert found.training
    assert torch.get_rng_state().equal(seeds)
    assert all(each.requires_grad and each.grad is None for each in found.parameters())
    found.tie_weights()
    found.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(loaded(TOKENS).logits, model(TOKENS).logits, atol=1e-4, rtol=0)
    assert loaded.lm_head.weight.dist(model.lm_head.weight) > 1


def test_bfloat16_and_a_tokenizers_padded_batch():
    model, batch = decoder().bfloat16(), {"input_ids": TOKENS, "attention_mask": TOKENS > 50}
    before = model(TOKENS).logits.float()
    with torch.inference_mode():
        geobis.rotate_model(model, batch, 3, progress=False)
    assert model.lm_head.weight.dtype == torch.bfloat16
    assert model(TOKENS).logits.float().dist(before) < 0.03 * before.norm()


@pytest.mark.parametrize("part", ["inputs", "weights"])
def test_a_learnt_rotation_rounds_better_than_hadamards(part):
    def error(model):
        for name, module in model.model.layers.named_modules():
            if part == "inputs" and name.endswith("layernorm"):
                module.register_forward_hook(lambda _, x, y: Format(4).rounded(y))
            if part == "weights" and name.endswith("_proj"):
                module.weight.data = Format(4).rounded(module.weight)
        return model(TOKENS.flip(1)).logits.dist(expected) ** 2

    expected = (model := decoder("mistral"))(TOKENS.flip(1)).logits
    learnt = rotated(model, 100, weight_only=part == "weights")
    assert error(learnt) < 0.8 * error(rotated(model, 0))


def test_a_stream_whose_own_axes_suit_the_weights_is_left_unrotated():
    model = decoder("mistral")
    for weight in model.model.layers.parameters():
        if weight.ndim == 2:
            # One entry in a row is rounded exactly, and a rotation would spread it.
            weight.data *= 5 * (weight.abs() == weight.abs().amax(1, keepdim=True))
    for block in model.model.layers:
        block.self_attn.o_proj.weight.data.zero_()
    found = rotated(model, 3, weight_only=True)
    assert_close(found.model.embed_tokens.weight, model.model.embed_tokens.weight)


def hooked():
    model = decoder()
    model.model.layers[0].register_forward_hook(lambda _, x, y: y.relu())
    return model


@pytest.mark.parametrize(
    ("build", "batches", "options", "message"),
    [
        (lambda: decoder("gemma"), [TOKENS], {}, "GemmaForCausalLM of model_type='gemma'"),
        (lambda: decoder().model, [TOKENS], {}, "LlamaModel"),
        (hooked, [TOKENS], {}, "logits would change"),
        (decoder, ["some text"], {}, "batches holds a str"),
        (decoder, [], {}, "no two tokens"),
        (decoder, [TOKENS + 9], {}, "ids outside 0 to 383"),
        (decoder, [TOKENS], {"bits": 1}, "bits=1"),
        (decoder, [TOKENS], {"group_size": 0}, "group_size=0"),
    ],
)
def test_what_does_not_fit_is_named_and_the_model_is_untouched(build, batches, options, message):
    before = copy.deepcopy(model := build())
    with pytest.raises(ValueError, match=message):
        geobis.rotate_model(model, batches, 2, **options)
    assert_identical(model, before)
    assert model.config.tie_word_embeddings == before.config.tie_word_embeddings


def test_the_command_writes_the_model_and_gives_the_perplexities(tmp_path):
    decoder().save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    (text := tmp_path / "text.txt").write_text(pydoc_data.topics.topics["while"] * 3, "utf-8-sig")
    words = [str(tmp_path), str(text), str(tmp_path / "new"), "--steps=5"]
    original, rounded, kept, rounded_anew = rotate_language_model.main(words).values()
    assert kept == pytest.approx(original, rel=1e-4)
    assert len({original, rounded, rounded_anew}) == 3
    assert (tmp_path / "new" / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("n", "dtype", "message"), [(4, torch.int64, "floating-point"), (2**20, None, "at most 65536")]
)
def test_hadamard_refuses_what_it_cannot_give(n, dtype, message):
    with pytest.raises(ValueError, match=message):
        geobis.hadamard(n, dtype=dtype)
