import re
from pathlib import Path

import pytest

import geobis
from geobis.optim.options import DEFAULTS, OPTIONAL

ROOT = Path(__file__).parents[1]
BLOCKS = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [page for page, blocks in BLOCKS.items() if blocks])
def test_the_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(BLOCKS[page]), page, "exec"), {"__name__": "snippets"})


def test_every_public_name_and_option_is_documented():
    api, options = ((ROOT / "docs" / page).read_text("utf-8") for page in ("api.md", "options.md"))
    assert [name for name in geobis.__all__ if f"::: geobis.{name}\n" not in api] == []
    assert [name for name in (*DEFAULTS, *OPTIONAL) if f"| `{name}` |" not in options] == []
