"""Which candidate is kept, and the report that says why."""

from typing import Any

from geobis.recipes.rotating.folding import Bases
from geobis.recipes.rotating.objectives import Formats
from geobis.recipes.rotating.rounding import Format
from geobis.recipes.rotating.trials import UNTOUCHED, Quantiser, Score, Trials, simulated

# Weights of this many bits or fewer are also tried alone, by default in groups of the usual size.
FEW_BITS = 4
USUAL_GROUP = 64


class Contest:
    """It begins with the untouched model, so that a faulty quantiser shows before the long work."""

    def __init__(self, trials: Trials, quantiser: Quantiser | None, formats: Formats) -> None:
        self._trials = trials
        self._judge = quantiser or simulated(trials.decoder, formats)
        # What evens the activations can harm the weights, and many round activations only mildly.
        self._guard = None
        bits, group_size = formats.weights
        if not quantiser and formats.activations and bits <= FEW_BITS:
            alone = Formats(Format(bits, group_size or USUAL_GROUP), None)
            self._guard = simulated(trials.decoder, alone)
        self._scores: dict[str, Score] = {}
        self._weights_alone: dict[str, float] = {}
        self._prices: dict[str, float] = {}
        self._entries: dict[str, Bases] = {}
        self.enter("untouched", UNTOUCHED)
        if quantiser and self._scores["untouched"] == trials.unquantised:
            raise ValueError("quantiser changed nothing. It must quantise its model in place.")

    def enter(self, name: str, bases: Bases) -> None:
        self._entries[name] = bases
        self._scores[name] = self._trials.run(bases, self._judge)
        if self._guard:
            self._weights_alone[name] = self._trials.run(bases, self._guard).divergence
            if self._weights_alone[name] > self._weights_alone["untouched"]:
                return
        self._prices[name] = self._scores[name].divergence * self._growth(bases)

    def _growth(self, bases: Bases) -> float:
        """Untying the embeddings must lower the divergence by as much as it enlarges the model."""
        decoder = self._trials.decoder
        if bases.stream is None or not decoder.is_tied:
            return 1.0
        size = sum(each.numel() for each in decoder.model.parameters())
        return 1 + decoder.table.weight.numel() / size

    @property
    def _winner(self) -> str:
        return min(self._prices, key=self._prices.__getitem__)

    @property
    def best(self) -> Bases:
        return self._entries[self._winner]

    def report(self) -> dict[str, Any]:
        scores = {"not quantised": self._trials.unquantised} | self._scores
        trials = {name: score._asdict() for name, score in scores.items()}
        for name, divergence in self._weights_alone.items():
            trials[name]["weights alone"] = divergence
        return {"chosen": self._winner, "trials": trials}


def table_of(report: dict[str, Any]) -> str:
    titles = report["trials"]["untouched"]
    lines = ["On held-out text".ljust(24) + "".join(title.rjust(15) for title in titles)]
    for name, figures in report["trials"].items():
        line = name.ljust(24) + "".join(f"{each:15.3f}" for each in figures.values())
        lines.append(line + "  chosen" if name == report["chosen"] else line)
    return "\n".join(lines)
