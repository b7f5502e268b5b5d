"""How each family of Hugging Face decoders differs from a Llama.

A `model_type` that is not listed is read as a Llama. That is safe, since the outputs are compared
before any weight changes.
"""

from typing import NamedTuple


class Family(NamedTuple):
    """The names are those of a block's children, but for `final_norm`."""

    attention: str = "self_attn"
    attention_norm: str | None = "input_layernorm"
    mlp_norm: str | None = "post_attention_layernorm"
    final_norm: str = "norm"
    #: A norm multiplies by its weight plus this.
    offset: float = 0.0
    #: The norms subtract the mean, as LayerNorm does.
    centres: bool = False
    #: Each branch ends in a norm of its own. No rotation of the stream can pass its scales.
    ends_in_norms: bool = False
    #: The fused layer holds q, k and v head by head, and not one after the other.
    interleaves: bool = False


_GEMMA_2 = Family(mlp_norm="pre_feedforward_layernorm", offset=1.0, ends_in_norms=True)
_OLMO_2 = Family(attention_norm=None, mlp_norm=None, ends_in_norms=True)

FAMILIES = {
    "gemma": Family(offset=1.0),
    "gemma2": _GEMMA_2,
    "gemma3_text": _GEMMA_2,
    "gpt_neox": Family("attention", final_norm="final_layer_norm", centres=True, interleaves=True),
    "olmo": Family(centres=True),
    "olmo2": _OLMO_2,
    "olmo3": _OLMO_2,
}

#: The matrices of a branch that write to the stream. All its others read from it.
WRITERS = ("o_proj", "dense", "down_proj", "dense_4h_to_h")
#: The layers whose last rows pass linearly to the branch's writer: values, or a gated MLP's units.
SOURCES = ("v_proj", "qkv_proj", "query_key_value", "up_proj", "gate_up_proj")

#: For vision-language models, the layer that writes the pictures to the stream. Text alone cannot
#: show whether that is all, so a model that is not listed keeps its stream unrotated.
PROJECTORS = {
    "idefics3": "model.connector.modality_projection.proj",
    "llava": "model.multi_modal_projector.linear_2",
    "mistral3": "model.multi_modal_projector.linear_2",
    "qwen2_5_vl": "model.visual.merger.mlp.2",
    "qwen2_vl": "model.visual.merger.mlp.2",
    "smolvlm": "model.connector.modality_projection.proj",
}
