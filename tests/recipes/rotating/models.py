"""Small decoders with outliers, of each family."""

import copy

import torch
import transformers

import geobis

TOKENS = torch.randint(3, 384, (8, 64), generator=torch.Generator().manual_seed(0))
SIZES = {
    "vocab_size": 384,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"num_key_value_heads": 4},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 10},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [1]},
    "mixtral": {"num_local_experts": 3},
    "phi3": {},
    "gemma": {},
    "gemma2": {},
    "gemma3_text": {},
    "olmo": {},
    "olmo2": {},
    "olmo3": {},
    "gpt_neox": {},
}


def config_of(family, **changes):
    return transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)


def roughened(model):
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter) / 5
        if "embed_" in name:
            parameter.data[:, :3] *= 8
    return model


def decoder(family="llama", **changes):
    return roughened(transformers.AutoModelForCausalLM.from_config(config_of(family, **changes)))


def rotated(model, steps, **options):
    return geobis.rotate_model(copy.deepcopy(model), [TOKENS], steps, progress=False, **options)


def rounded(rows, bits=4):
    step = rows.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
    return (rows / step).round() * step


def round_(model, weights=True, activations=False):
    for layer in model.get_decoder().layers.modules():
        if isinstance(layer, torch.nn.Linear) and weights:
            layer.weight.data = rounded(layer.weight.data)
        if isinstance(layer, torch.nn.Linear) and activations:
            layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    return model
