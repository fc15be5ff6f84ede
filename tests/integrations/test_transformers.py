"""Unedited scripts on two ranks, against the same scripts under the stock Trainer."""

import json

import pytest
import torch

from tests.harness import assert_close
from tests.integrations.ranks import Results

LAYOUTS = ("dp=2", "zero=3", "tp=2", "pp=2")
SPLIT = [(script, layout) for script in ("causal", "sft", "dpo") for layout in LAYOUTS]
SPLIT += [(script, layout) for script in ("grpo", "sentences") for layout in LAYOUTS[:2]]
SPLIT += [("seq2seq", "zero=3"), ("lora", "zero=3"), ("subclass", "zero=3")]
# A script, its layout, and the script that it equals under the stock Trainer.
SAME = [
    ("causal_resumed", "pp=2", "causal"),
    ("causal_resumed_from_plain", "tp=2", "causal"),
    ("terminated_and_resumed", "dp=2", "causal"),
    ("best_in_store", "zero=3", "best"),
    ("best_resumed_in_store", "tp=2", "best"),
    ("lora_resumed", "tp=2", "lora"),
    ("sentences_resumed", "dp=2", "sentences"),
    *((name, "zero=3", name) for name in ("sft_resumed", "dpo_resumed", "dpo_precomputed")),
    *((name, "dp=2", name) for name in ("sft_packed", "from_model_init")),
]
OTHERS = [("bf16", "zero=3"), ("dropout", "dp=2"), ("dropout_resumed", "dp=2")]
OTHERS += [("example", "zero=3"), ("sentences_cached", "dp=2")]


@pytest.fixture(scope="module")
def results(tmp_path_factory, store):
    plain = dict.fromkeys([*(name for name, _ in SPLIT), *(name for *_, name in SAME), "bf16"])
    runs = [*SPLIT, *(run[:2] for run in SAME), *OTHERS]
    return Results("trainers", [*plain], runs, tmp_path_factory.mktemp("trainers"), store)


@pytest.mark.parametrize(("script", "layout"), SPLIT)
def test_equals_one_process_with_the_work_split(results, script, layout):
    results.assert_same(script, layout)
    results.assert_split(script, layout, *["scored"] * (script in ("sft", "dpo")))


@pytest.mark.parametrize(("script", "layout", "reference"), SAME)
def test_equals_one_process(results, script, layout, reference):
    results.assert_same(script, layout, reference)


def test_only_the_last_stage_scores_tokens(results):
    first, last = (result["split"]["scored"] for result in results.of("sft", "pp=2"))
    assert first < last / 10


def test_bf16(results):
    results.assert_same("bf16", "zero=3", tolerance=1e-2)


def test_a_resume_in_the_same_layout_repeats_the_dropout(results):
    assert_close(results.of("dropout_resumed", "dp=2"), results.of("dropout", "dp=2"), 0)


def test_checkpoints_have_the_trainers_files(results):
    ours, stock = (results.folder / f"causal-{layout}" for layout in ("zero=3", "plain"))

    def names(folder):
        return {path.name for path in folder.iterdir()}

    assert names(ours) == names(stock)
    ours, stock = ours / "checkpoint-4", stock / "checkpoint-4"
    assert names(ours) ^ names(stock) == {"optimizer.pt", "optimizer-isotrain"}
    states = [json.loads((each / "trainer_state.json").read_text()) for each in (ours, stock)]
    assert states[0] | {"log_history": None} == states[1] | {"log_history": None}


def test_an_adapters_checkpoint_leaves_out_the_base_model(results):
    state = results.folder / "lora-zero=3/checkpoint-2/optimizer-isotrain/manifest.json"
    assert "lora_A" in state.read_text() and "embed_tokens" not in state.read_text()


def test_gradient_caching_is_refused(results):
    with pytest.raises(AssertionError, match="a backward pass inside a gradient's hook"):
        results.of("sentences_cached", "dp=2")


def test_the_dpo_example_trains_and_saves(results):
    for found in results.of("example", "zero=3"):
        assert_close(found["saved"], found["weights"], 0)
        assert not torch.equal(found["saved"]["lm_head.weight"], found["start"]["lm_head.weight"])
