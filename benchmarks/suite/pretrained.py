"""The jobs that start from a pretrained model."""

import gzip
import random
import re
from functools import cached_property
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate

from benchmarks.suite.job import Job, some
from geobis.experiments.supervised.data import load_images

HELD_OUT = 2000


class Classifier(Job):
    """A new head on a trained body. `examples` has inputs and labels, the held-out ones first."""

    unit = "error, %"
    batch = 16
    examples: tuple[Tensor, Tensor]

    def logits(self, model: nn.Module, inputs: Tensor) -> Tensor:
        return model(inputs).logits

    def loss(self, model: nn.Module) -> Tensor:
        inputs, labels = some(self.batch, *(each[HELD_OUT:] for each in self.examples))
        return cross_entropy(self.logits(model, inputs), labels)

    def score(self, model: nn.Module, tuning: bool) -> float:
        inputs, labels = (each[int(tuning) : HELD_OUT : 2] for each in self.examples)
        guesses = torch.cat([self.logits(model, part).argmax(1) for part in inputs.split(50)])
        return 100 * (guesses != labels).float().mean().item()


class Sentences(Classifier):
    name: str
    classes: int
    length = 16

    def labelled(self) -> list[tuple[str, int]]:
        raise NotImplementedError

    @cached_property
    def examples(self) -> tuple[Tensor, Tensor]:
        pairs = self.labelled()
        random.Random(0).shuffle(pairs)
        texts, labels = zip(*pairs[: 5 * HELD_OUT], strict=True)
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
        tokens = tokenizer(texts, padding=True, truncation=True, max_length=self.length)
        return torch.tensor(tokens.input_ids), torch.tensor(labels)

    def model(self) -> nn.Module:
        kind = transformers.AutoModelForSequenceClassification
        return kind.from_pretrained(self.name, num_labels=self.classes)

    def logits(self, model: nn.Module, inputs: Tensor) -> Tensor:
        return model(inputs, attention_mask=inputs != model.config.pad_token_id).logits


class Topics(Sentences):
    """From which of the 20 longest articles of WikiText-2's test split does a sentence come?"""

    title, steps, lowest_rate = "MiniLM, new head", 60, 3e-5
    name, classes, batch = "sentence-transformers/all-MiniLM-L6-v2", 20, 32

    def labelled(self) -> list[tuple[str, int]]:
        text = (self.data_dir / "wikitext-2" / "wiki.test.tokens").read_text(encoding="utf-8")
        articles = sorted(re.split(r"\n \n = [^=].* = \n", text), key=len)[-self.classes :]
        return [
            (sentence.replace("<unk>", ""), label)
            for label, article in enumerate(articles)
            for sentence in article.split(" . ")
        ]


class Fields(Sentences):
    """To which field does a definition of the dictionary belong?"""

    title, steps, lowest_rate = "E5, sentence classifier", 60, 3e-5
    name, classes = "intfloat/e5-small-v2", 8

    def labelled(self) -> list[tuple[str, int]]:
        text = gzip.decompress((self.data_dir / "gcide.dict.dz").read_bytes()).decode("latin-1")
        fields = "Bot", "Chem", "Med", "Anat", "Naut", "Min", "Mus", "Arch"
        return [
            (" ".join(definition.split()), label)
            for label, field in enumerate(fields)
            for definition in re.findall(rf"\({field}\.\)\s+([A-Z][^.]+)", text)[:1000]
        ]


class Pictures(Classifier):
    """CIFAR-10's first batch."""

    @cached_property
    def examples(self) -> tuple[Tensor, Tensor]:
        data = load_images("cifar10-first-batch", self.data_dir)
        images = torch.cat([data.validation[:HELD_OUT], data.training])
        labels = torch.cat([data.validation_labels[:HELD_OUT], data.training_labels])
        # The models expect a deviation of about 1.
        return images / 0.225, labels


class ResNet(Pictures):
    title, steps, lowest_rate, batch = "ResNet-18, new head", 100, 3e-4, 64

    def model(self) -> nn.Module:
        import timm

        return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)

    def logits(self, model: nn.Module, inputs: Tensor) -> Tensor:
        return model(inputs)


class Dino(Pictures):
    title, steps, lowest_rate = "DINOv2, new head", 60, 1e-5

    def model(self) -> nn.Module:
        kind = transformers.AutoModelForImageClassification
        return kind.from_pretrained("facebook/dinov2-small", num_labels=10)

    def logits(self, model: nn.Module, inputs: Tensor) -> Tensor:
        return model(interpolate(inputs, size=56, mode="bicubic")).logits


class TrainedOn(Job):
    """A language model goes on learning, from WikiText-2's validation split to its test split."""

    unit = "loss"
    name: str
    batch, length = 2, 128
    #: The layers that get LoRA's adapters of rank 8. With none, every weight is trained.
    adapted: tuple[str, ...] = ()

    @cached_property
    def windows(self) -> dict[str, Tensor]:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(self.name)
        found = {}
        for split in ("valid", "test"):
            path = self.data_dir / "wikitext-2" / f"wiki.{split}.tokens"
            tokens = tokenizer(path.read_text(encoding="utf-8"), verbose=False).input_ids
            found[split] = torch.tensor(tokens).unfold(0, self.length, self.length)
        return found

    def model(self) -> nn.Module:
        model = transformers.AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32)
        if not self.adapted:
            return model
        transposed = model.config.model_type == "gpt2"
        config = peft.LoraConfig(target_modules=list(self.adapted), fan_in_fan_out=transposed)
        return peft.get_peft_model(model, config)

    def loss(self, model: nn.Module) -> Tensor:
        (windows,) = some(self.batch, self.windows["valid"])
        return model(windows, labels=windows).loss

    def score(self, model: nn.Module, tuning: bool) -> float:
        parts = self.windows["test"][int(tuning) :: 70][:32].split(4)
        return torch.stack([model(part, labels=part).loss for part in parts]).mean().item()


class Gpt2(TrainedOn):
    title, steps, lowest_rate, name = "distilgpt2, trained on", 24, 3e-5, "distilbert/distilgpt2"


class Pythia(TrainedOn):
    title, steps, lowest_rate, name = "Pythia-14M, trained on", 100, 3e-5, "EleutherAI/pythia-14m"


class PythiaLora(Pythia):
    title, lowest_rate, adapted = "Pythia-14M, LoRA", 1e-3, ("query_key_value", "dense")


class Gpt2Lora(Gpt2):
    title, lowest_rate, adapted = "distilgpt2, LoRA", 1e-3, ("c_attn",)
