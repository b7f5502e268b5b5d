import pytest

from tests.mutations import MUTATIONS, ROOT


@pytest.mark.parametrize(("file", "formula"), [mutation[:2] for mutation in MUTATIONS])
def test_each_mutation_still_finds_its_formula(file, formula):
    assert (ROOT / "src" / "geobis" / file).read_text("utf-8").count(formula) == 1
