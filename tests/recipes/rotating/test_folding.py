"""Each family keeps its outputs under any change of basis that it is offered."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

from geobis.recipes.rotating.decoders import decoder_of
from geobis.recipes.rotating.folding import fold_
from geobis.recipes.rotating.learning import random_bases
from tests.recipes.rotating.models import (
    FAMILIES,
    TOKENS,
    config_of,
    decoder,
    rotated,
    roughened,
    round_,
)


def scrambled(model):
    """A copy under a rotation, random scales, and heads' matrices that are not orthogonal."""
    parts = decoder_of(copy.deepcopy(model))
    bases = random_bases(parts, 0)
    for number, branch in enumerate(parts.branches):
        if branch.norm and branch.norm.scales is not None:
            bases.norms[number] = torch.rand(48) + 0.5
        if number in bases.passages:
            bases.passages[number] += torch.randn_like(bases.passages[number]) / 20
        elif branch.passage:
            bases.passages[number] = torch.rand(len(branch.passage.rows)) + 0.5
    fold_(parts, bases)
    return parts.model


def reloaded(model, folder):
    model.tie_weights()
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder)


@pytest.mark.parametrize("family", [*FAMILIES, "granite", "smollm3"])
def test_outputs_are_kept_and_saved(family, tmp_path):
    model = decoder(family)
    found = reloaded(scrambled(model), tmp_path)
    assert_close(found(TOKENS).logits, model(TOKENS).logits, atol=2e-4, rtol=0)
    turned = found.lm_head.weight.dist(model.lm_head.weight) > 1
    assert turned == (family not in ("gemma2", "gemma3_text", "olmo2", "olmo3"))
    # A stream that cannot turn still leaves the heads to change.
    assert any(
        not old.equal(new) for old, new in zip(model.parameters(), found.parameters(), strict=False)
    )


@pytest.mark.parametrize(
    "family", ["qwen2_moe", "mixtral", "phi3", "gemma3_text", "olmo", "olmo2", "gpt_neox"]
)
def test_each_kind_of_layout_is_learnt(family):
    model = decoder(family, num_hidden_layers=1)
    copies = []
    # It keeps each candidate as it was handed over.
    rotated(model, 2, quantiser=lambda each: (copies.append(each(TOKENS).logits), round_(each)))
    assert len(copies) == (4 if family in ("gemma3_text", "olmo2") else 5)
    for logits in copies:
        assert_close(logits, model(TOKENS).logits, atol=2e-4, rtol=0)


def test_clipped_values_keep_their_basis():
    model = decoder("olmo", clip_qkv=0.5)
    assert_close(rotated(model, 0)(TOKENS).logits, model(TOKENS).logits, atol=2e-4, rtol=0)


VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
SQUARES = VISION | {"image_size": 8, "patch_size": 4}
QWEN = {"depth": 1, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2]}}


def seeing(kind):
    """A vision-language model, and its inputs for one picture."""
    pixels = torch.randn(1, 3, 8, 8)
    given = {"pixel_values": pixels}
    count = 1
    if kind.startswith("qwen"):
        own = {"embed_dim": 16, "hidden_size": 48}
        if kind == "qwen2_5_vl":
            own = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 48}
        options = {
            "text_config": config_of(f"{kind}_text", **ROPE).to_dict(),
            "vision_config": QWEN | own,
        }
        given = {"pixel_values": torch.randn(4, 12), "image_grid_thw": torch.tensor([[1, 2, 2]])}
    else:
        options = {"text_config": config_of("mistral").to_dict(), "vision_config": dict(SQUARES)}
        if kind in ("idefics3", "smolvlm"):
            options["pad_token_id"] = 0
            given = {"pixel_values": pixels[None]}
        elif kind == "mistral3":
            options["vision_config"] |= {"head_dim": 8, "patch_size": 2}
            given["image_sizes"] = torch.tensor([[8, 8]])
            count = 4
        else:
            count = 4
    name = "image_token_index" if kind in ("llava", "vipllava", "mistral3") else "image_token_id"
    if kind == "vipllava":
        options["vision_feature_layers"] = [-1]
    config = transformers.AutoConfig.for_model(kind, **options, **{name: 2})
    ids = torch.cat([TOKENS[:1, :4], torch.full((1, count), 2), TOKENS[:1, 4:8]], 1)
    if kind.startswith("qwen"):
        given["mm_token_type_ids"] = (ids == 2).int()
    model = transformers.AutoModelForImageTextToText.from_config(config)
    return roughened(model).eval(), given | {"input_ids": ids}


@pytest.mark.parametrize(
    "kind", ["llava", "idefics3", "smolvlm", "mistral3", "qwen2_vl", "qwen2_5_vl", "vipllava"]
)
def test_a_vision_language_model_sees_the_same(kind, tmp_path):
    model, given = seeing(kind)
    found = reloaded(rotated(model, 0), tmp_path)
    assert_close(found(**given).logits, model(**given).logits, atol=2e-4, rtol=0)
    # A projector that is not listed leaves the stream as it is.
    assert found.lm_head.weight.equal(model.lm_head.weight) == (kind == "vipllava")


def test_a_vision_language_model_is_learnt_from_text():
    model, given = seeing("llava")
    found = rotated(model, 2)
    assert found.rotation_report["chosen"] != "untouched"
    assert_close(found(**given).logits, model(**given).logits, atol=2e-4, rtol=0)
