"""A block Hadamard transform before each down layer, which runs in the forward pass.

It is described in the format of `compressed-tensors`, which vLLM reads from a checkpoint.
"""

from typing import Any

from geobis.optim.options import check_integer
from geobis.recipes.rotating.decoders import Decoder
from geobis.recipes.rotating.folding import own_configs_


def transform_config(decoder: Decoder, block: int) -> Any:
    """The description, or a `ValueError` if the blocks do not fit."""
    check_integer("down_hadamard", block, 2)
    downs = [branch.down for branch in decoder.branches if branch.down]
    if not downs:
        raise ValueError("down_hadamard needs down layers outside experts. Leave it out.")
    largest = min(each.in_features & -each.in_features for each in downs)
    if largest % block:
        raise ValueError(
            f"down_hadamard={block} must be a power of two that divides the MLPs' width. Give at "
            f"most {largest}."
        )
    from compressed_tensors.transform import TransformArgs, TransformConfig, TransformScheme

    targets = [name for name, module in decoder.model.named_modules() if module in downs]
    sides = [
        TransformArgs(targets=targets, location="input"),
        TransformArgs(targets=targets, location="weight_input", inverse=True),
    ]
    scheme = TransformScheme(type="hadamard", head_dim=block, apply=sides)
    return TransformConfig(config_groups={"down": scheme})


def transform_(model: Any, config: Any) -> None:
    """Apply it, and note it where `save_pretrained` finds it."""
    from compressed_tensors.transform import apply_transform_config

    own_configs_(model)
    apply_transform_config(model, config)
    model.config.quantization_config = {
        "quant_method": "compressed-tensors",
        "transform_config": config.model_dump(mode="json"),
    }
