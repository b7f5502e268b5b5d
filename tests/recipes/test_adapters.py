"""`lora_optimizer` on each variant that PEFT offers, and on a 4-bit model."""

import warnings

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import geobis

TOKENS = torch.arange(24).view(2, 12) % 7
SIZES = {"vocab_size": 16, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
BLOCKS = {"target_modules_bd_a": ["q_proj"], "target_modules_bd_b": ["v_proj"], "nblocks": 2}
STARTS = [False, "gaussian", "olora", "pissa", "orthogonal", "nora"]
PLAIN = {
    **{f"start {start}": {"init_lora_weights": start} for start in STARTS},
    "PiSSA at rank 1": {"init_lora_weights": "pissa", "r": 1},
    "LoRA-GA": {"init_lora_weights": "lora_ga", "lora_ga_config": peft.LoraGAConfig()},
    "dropout and a bias": {"lora_dropout": 0.5, "lora_bias": True},
    "DoRA": {"use_dora": True},
    "Monte Carlo": {"monteclora_config": peft.MontecloraConfig()},
    "VeLoRA": {"velora_config": peft.VeloraConfig()},
}
OTHERS = {
    "KaSA": {"kasa_config": peft.KasaConfig()},
    "block-diagonal": {"use_bdlora": peft.BdLoraConfig(**BLOCKS)},
    "activated": {"alora_invocation_tokens": [3], "task_type": "CAUSAL_LM"},
    "of a parameter": {"target_modules": [], "target_parameters": ["up_proj.weight"]},
    "tied": {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def llama(**sizes):
    config = transformers.LlamaConfig(
        **SIZES | sizes, num_attention_heads=2, tie_word_embeddings=True
    )
    return transformers.LlamaForCausalLM(config)


def adapted(model, **config):
    config = peft.LoraConfig(**{"target_modules": ["q_proj", "v_proj"], "r": 4, **config})
    if config.lora_ga_config:
        peft.preprocess_loraga(model, config, lambda: loss_of(model).backward())
    return peft.get_peft_model(model, config).eval()


def loss_of(model):
    return model(input_ids=TOKENS, labels=TOKENS).loss


def built(model):
    before, seeds = model(input_ids=TOKENS).logits, torch.get_rng_state()
    optimizer = geobis.lora_optimizer(model, 40, 0.003, weight_decay=0)
    assert torch.get_rng_state().equal(seeds)
    assert_close(model(input_ids=TOKENS).logits, before, atol=1e-4, rtol=1e-4)
    return optimizer


def first_step(model, optimizer):
    """The change that B makes to one layer."""
    layer = model.model.model.layers[0].self_attn.v_proj
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    start, up.grad = up.detach().clone(), torch.randn_like(up)
    optimizer.step()
    return layer, (layer.scaling["default"] * (up - start) @ down).norm().item()


def assert_learns(model, optimizer):
    start = loss_of(model).item()
    for _ in range(5):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    assert loss_of(model) < start


@pytest.mark.parametrize("variant", PLAIN)
def test_a_plain_adapter_keeps_its_outputs_and_steps_by_the_rate(variant):
    model = adapted(llama(), **PLAIN[variant])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer = built(model)
    layer, change = first_step(model, optimizer)
    assert change / layer.weight.norm().item() == pytest.approx(0.003, rel=1e-3)


@pytest.mark.parametrize("variant", OTHERS)
def test_any_other_keeps_its_outputs_and_takes_adamw(variant):
    model = adapted(llama(), **OTHERS[variant])
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.05)
    with pytest.warns(UserWarning, match="take AdamW"):
        optimizer = built(model)
    assert [group["manifold"] for group in optimizer.param_groups] == ["euclidean"]
    assert_learns(model, optimizer)


def test_experts_that_take_other_inputs_take_adamw():
    sizes = {"num_key_value_heads": 2, "kv_channels": 16, "num_local_experts": 2}
    model = transformers.JetMoeForCausalLM(transformers.JetMoeConfig(**SIZES, **sizes))
    targets = {"target_modules": ["kv_proj"], "target_parameters": ["mlp.input_linear.weight"]}
    with pytest.warns(UserWarning, match="input_linear.*take AdamW"):
        optimizer = built(model := adapted(model, **targets))
    assert_learns(model, optimizer)


def test_at_a_high_rank_the_input_factor_follows_its_whole_gradient():
    model = adapted(llama(hidden_size=256), r=128)
    optimizer = built(model)
    down = optimizer.param_groups[0]["params"][0]
    start, down.grad = down.detach().clone(), torch.randn_like(down)
    optimizer.step()
    assert torch.cosine_similarity((start - down).flatten(), down.grad.flatten(), 0) > 0.7


def test_a_four_bit_model(tmp_path):
    (whole := llama()).save_pretrained(tmp_path)
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path, quantization_config=bits, device_map="cpu"
    )
    # In evaluation, some processors repack the weights for inference alone.
    optimizer = built(model := adapted(model).train())
    layer, change = first_step(model, optimizer)
    assert layer.weight.dtype == torch.uint8
    size = whole.model.layers[0].self_attn.v_proj.weight.norm().item()
    assert change / size == pytest.approx(0.003, rel=0.03)
    assert_learns(model, optimizer)
    trained = [each.clone() for each in model.parameters() if each.requires_grad]
    built(model)
    assert all(map(torch.equal, trained, (p for p in model.parameters() if p.requires_grad)))
