"""The fine-tuning example in a process of its own, which takes each step only when told to."""

import json
from typing import Any

import transformers

from benchmarks.finetune_steps import READY
from examples.finetune_language_model import main


class Turns(transformers.TrainerCallback):
    """Waits for a line of input before each step, and so before the stopwatch starts."""

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        input(READY)


if __name__ == "__main__":
    print(json.dumps(main(callbacks=[Turns()])))
