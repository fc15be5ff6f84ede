"""Lightning modules on two ranks, against the same scripts under the default strategy."""

import pytest

from isotrain.formats import open_checkpoint
from tests.integrations.ranks import Results

LAYOUTS = ("dp=2", "zero=3", "tp=2", "pp=2")
SPLIT = [("classifier", layout) for layout in LAYOUTS]
SPLIT += [("language", "zero=3"), ("language", "pp=2"), ("stream", "dp=2")]
# A script, its layout, and the script that it equals under the default strategy.
SAME = [
    ("classifier_sharded", "zero=3", "classifier"),
    ("classifier_resumed_in_epoch", "tp=2", "classifier"),
    ("classifier_resumed_after_epoch", "dp=2", "classifier"),
    ("classifier_resumed_sharded", "pp=2", "classifier"),
    ("classifier_terminated_and_resumed", "dp=2", "classifier"),
    ("stream_resumed", "zero=3", "stream"),
    *((name, "zero=3", name) for name in ("stored", "gan")),
    *((name, "pp=2", name) for name in ("gan", "language_as_by_default")),
]
OTHERS = [("language_in_bf16", "dp=2"), ("example", "zero=3")]


@pytest.fixture(scope="module")
def results(tmp_path_factory, store):
    plain = [*(name for name, _ in SPLIT), *(name for *_, name in SAME), "language_in_bf16"]
    runs = [*SPLIT, *(run[:2] for run in SAME), *OTHERS]
    folder = tmp_path_factory.mktemp("modules")
    return Results("modules", [*dict.fromkeys(plain)], runs, folder, store)


@pytest.mark.parametrize(("script", "layout"), SPLIT)
def test_equals_one_process_with_the_work_split(results, script, layout):
    results.assert_same(script, layout)
    results.assert_split(script, layout)


@pytest.mark.parametrize(("script", "layout", "reference"), SAME)
def test_equals_one_process(results, script, layout, reference):
    results.assert_same(script, layout, reference)


def test_bf16(results):
    results.assert_same("language_in_bf16", "dp=2", tolerance=1e-2)


def test_the_same_checkpoints_are_kept(results):
    def names(run):
        return sorted(path.name for path in (results.folder / run).iterdir())

    assert names("classifier-tp=2") == names("classifier-plain")
    assert names("classifier_sharded-zero=3") == names("classifier-plain")
    sharded = open_checkpoint(results.folder / "classifier_sharded-zero=3/only.ckpt")
    assert "head.weight" in sharded.weights().tensors


def test_the_example_learns(results):
    assert all(found["accuracy"] > 0.9 for found in results.of("example", "zero=3"))
