"""Fine-tuning a language model's attention by geobis's two recipes, beside the alternatives.

    python examples/finetune_language_model.py wiki.valid.tokens wiki.test.tokens

The files are any two plain texts, such as splits of WikiText-2 (Merity, Xiong, Bradbury and Socher
2016). It needs the extra `finetune`, and prints one line of JSON.
"""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import geobis

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj"]
# The first two carry from model to model. The others are for SmolLM2 alone.
RATES = {
    "orthonormal-lora": None,
    "rotation": 3e-3,
    "isospectral": 7e-5,
    "oft": 5e-4,
    "lora": 7e-3,
    "adam": 6e-4,
}
LENGTH = 128


def prepare(
    model: Any, method: str, lr: float | None, steps: int, layers: list[str]
) -> tuple[Any, torch.optim.Optimizer]:
    """Freeze all but these layers, and choose how those are trained."""
    if method.endswith("lora"):
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=layers))
    elif method == "oft":
        model = peft.get_peft_model(model, peft.OFTConfig(target_modules=layers))
    else:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name.endswith(tuple(f".{each}.weight" for each in layers)))
    weights = [f"*.{each}.weight" for each in layers]
    if method == "orthonormal-lora":
        return model, geobis.lora_optimizer(model, steps, lr)
    if method == "rotation":
        groups = geobis.param_groups(model, isospectral=weights)
        return model, geobis.Muon(groups, lr, momentum=0.8, side="both")
    if method == "isospectral":
        return model, geobis.Adam(geobis.param_groups(model, isospectral=weights), lr)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return model, torch.optim.AdamW(trained, lr, fused=True)


class Stopwatch(transformers.TrainerCallback):
    """Times the steps after the first, which loads kernels, and stops when the time is up."""

    def __init__(self, limit: float) -> None:
        self.limit, self.begin, self.seconds = limit, 0.0, 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.begin = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step > 1:
            self.seconds += time.perf_counter() - self.begin
        control.should_training_stop |= self.seconds >= self.limit


def read_text(path: Path, tokenizer: Any, count: int) -> list[dict[str, torch.Tensor]]:
    """Up to `count` windows of tokens, spread evenly over the file."""
    tokens = torch.tensor(tokenizer(path.read_text(encoding="utf-8-sig"), verbose=False).input_ids)
    if len(tokens) < LENGTH:
        raise SystemExit(f"{path} has {len(tokens)} tokens. Give a text of at least {LENGTH}.")
    windows = tokens.unfold(0, LENGTH, LENGTH)
    chosen = windows[:: max(1, len(windows) // count)][:count]
    return [{"input_ids": window, "labels": window} for window in chosen]


def main(arguments: list[str] | None = None, callbacks: Sequence[Any] = ()) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("training_text", type=Path)
    parser.add_argument("test_text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--method",
        choices=RATES,
        default="orthonormal-lora",
        help="rotation is under Muon, isospectral under Adam",
    )
    parser.add_argument("--layers", nargs="+", default=PROJECTIONS, help="the ends of their names")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--lr", type=float, help="by default, one tuned for the method")
    parser.add_argument("--steps", type=int, default=40, help="the most steps")
    parser.add_argument("--seconds", type=float, default=math.inf, help="the most training time")
    parser.add_argument("--test-windows", type=int, default=32, help=f"of {LENGTH} tokens each")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    transformers.set_seed(options.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    training = read_text(options.training_text, tokenizer, 100_000)
    test = read_text(options.test_text, tokenizer, options.test_windows)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    lr = RATES[options.method] if options.lr is None else options.lr
    model, optimizer = prepare(model, options.method, lr, options.steps, options.layers)
    stopwatch = Stopwatch(options.seconds)
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            seed=options.seed,
            max_steps=options.steps,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            save_strategy="no",
            label_names=["labels"],
            prediction_loss_only=True,
            dataloader_pin_memory=False,
            report_to=[],
        )
        trainer = transformers.Trainer(
            model,
            settings,
            train_dataset=training,
            optimizers=(optimizer, None),
            callbacks=[*callbacks, stopwatch],
        )
        steps = trainer.train().global_step
        loss = trainer.evaluate(test)["eval_loss"]
    return {"perplexity": math.exp(loss), "steps": steps, "seconds": stopwatch.seconds}


if __name__ == "__main__":
    print(json.dumps(main()))
