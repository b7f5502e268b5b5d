"""Each example, at a small size, does what it says."""

import math
import pydoc_data.topics
from pathlib import Path

import pytest

from examples import (
    graph_matching,
    hyperbolic_tree,
    independent_components,
    language_model,
    lipschitz_classifier,
    max_cut,
    orthogonal_rnn,
    pca,
    pose_graph,
    spd_tree,
)


def test_the_rnn_learns():
    result = orthogonal_rnn.main(steps=150)
    assert result["accuracy"] > 0.6
    assert result["constraint error"] < 1e-5


def test_the_attack_flips_images_but_no_certified_one():
    accuracy, certified, flipped, others = lipschitz_classifier.main(150, attack_steps=6).values()
    assert accuracy > certified > 0.5
    assert flipped == 0 < others


def test_the_language_model_beats_the_frequencies_of_its_bytes():
    text = "".join(pydoc_data.topics.topics.values()).encode()
    shares = [text.count(byte) / len(text) for byte in set(text)]
    entropy = -sum(share * math.log(share) for share in shares)
    assert language_model.main(steps=100, width=64)["after"] < 0.8 * entropy


def test_the_spd_table_brings_ancestors_near():
    start, end = spd_tree.main(steps=120).values()
    assert end < 0.6 * start


def test_pca_agrees_with_scikit_learn():
    ours, theirs, distance = pca.main().values()
    assert ours == pytest.approx(theirs)
    assert distance < 1e-4


def test_the_graphs_are_matched():
    assert graph_matching.main(nodes=40)["share of nodes matched"] == 1


def test_the_photographs_are_untangled():
    mixed, unmixed, _, reason = independent_components.main().values()
    assert (mixed < 0.9, unmixed > 0.99, reason) == (True, True, "tolerance_grad")


def test_the_dual_bound_meets_the_relaxation_of_a_five_cycle(tmp_path):
    # Its value is 5(1 + cos(π/5))/2, and its best cut 4.
    lines = ["5", "1", "5", "1 1 1 1 1"]
    for i in range(1, 6):
        low, high = sorted((i, i % 5 + 1))
        lines += f"0 1 {i} {i} 0.5", f"0 1 {low} {high} -0.25", f"{i} 1 {i} {i} 1"
    (path := tmp_path / "cycle.dat-s").write_text("\r\n".join(['"a cycle', *lines]), "utf-8-sig")
    value = 2.5 * (1 + math.cos(math.pi / 5))
    assert list(max_cut.main(path).values()) == pytest.approx([4, value, value], abs=1e-4)


def test_a_preconditioned_pose_graph_ends_as_the_plain_one_but_far_sooner():
    quick, plain = (pose_graph.solve(pose_graph.random_walk(60), each) for each in (True, False))
    assert quick["end"] == pytest.approx(plain["end"], rel=1e-5)
    assert quick["end"] < quick["start"]
    assert quick["evaluations"] < plain["evaluations"] / 5


def test_the_tree_fits_hyperbolic_space_better():
    hyperbolic, flat = hyperbolic_tree.main(steps=400).values()
    assert hyperbolic < 0.7 * flat


@pytest.mark.parametrize(
    "method", ["orthonormal-lora", "rotation", "isospectral", "oft", "lora", "adam"]
)
def test_fine_tuning_lowers_the_perplexity_of_a_tiny_model(tmp_path: Path, method):
    import transformers

    from examples import finetune_language_model

    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.LlamaConfig(vocab_size=384, initializer_range=0.1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    # Python's own reference manual is a real text that is always at hand.
    texts = [tmp_path / f"{topic}.txt" for topic in ("types", "specialnames")]
    for text in texts:
        text.write_text(pydoc_data.topics.topics[text.stem], encoding="utf-8")
    common = [*map(str, texts), f"--model={tmp_path}", f"--method={method}", "--test-windows=4"]
    before = finetune_language_model.main([*common, "--lr=0", "--seconds=0"])
    after = finetune_language_model.main([*common, "--lr=0.01", "--steps=15"])
    assert (before["steps"], after["steps"]) == (1, 15)
    assert after["perplexity"] < 0.9 * before["perplexity"]
