"""Writing results into the manual."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

import torch

DOCS = Path(__file__).parents[1] / "docs"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def figure(value: float) -> str:
    """Three significant digits."""
    return f"{float(f'{value:.3g}'):g}"


def machine(device: str = "cpu") -> str:
    """The hardware and versions that a figure was measured with."""
    if device == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        details = Path("/proc/cpuinfo").read_text() if os.path.exists("/proc/cpuinfo") else ""
        found = re.search(r"model name\s*: (.*)", details)
        name = found[1] if found else platform.processor()
        hardware = (
            f"{name}, {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"
        )
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "numba", "geoopt"))
    return f"*{hardware}; Python {platform.python_version()}, {packages}.*"


def publish(section: str, *paragraphs: str, device: str = "cpu") -> None:
    """Print a section, and put it between its markers in the manual."""
    text = "\n\n".join([*paragraphs, machine(device)])
    print(text, flush=True)
    begin = f"<!-- {section} -->\n"
    (page,) = (each for each in DOCS.rglob("*.md") if begin in each.read_text())
    before, rest = page.read_text().split(begin)
    _, after = rest.split(end := f"<!-- /{section} -->")
    page.write_text(f"{before}{begin}\n{text}\n\n{end}{after}")
