"""The steps that users take by default, on a small Llama."""

import pytest
import torch

import geobis

RULES = {"Muon": geobis.Muon, "Adam": geobis.Adam}


def with_gradients(model):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    return model


def llama_step(rule, dtype, layers, **options):
    """The optimizer, after one step. The matrices are just large enough to be cut into cells."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 144, "intermediate_size": 160, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=32, num_attention_heads=4, **sizes)
    model = transformers.LlamaForCausalLM(config).to(dtype)
    given = model if rule == "Muon" else geobis.param_groups(model, orthogonal="*_proj.weight")
    stepper = RULES[rule](given, **options)
    with_gradients(model)
    stepper.step()
    return stepper
