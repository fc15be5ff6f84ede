"""The same scripts under real Accelerate and under isotrain.accelerate."""

import functools

import pytest
from safetensors.torch import load_file
from torch import nn

from isotrain import IsotrainWarning
from tests.accelerate import scripts
from tests.accelerate.scripts import SizedStream, Stream, network, rows, run, training
from tests.harness import assert_close

SHUFFLE = {"shuffle": True}
WORKER = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
SCRIPTS = {
    "uneven tail": training(rows, 21, 4, SHUFFLE),
    "accumulation": training(rows, 19, 2, SHUFFLE, accumulation=3),
    "fewer rows than a round": training(rows, 3, 4),
    "drop_last": training(rows, 21, 3, SHUFFLE | {"drop_last": True}),
    "split_batches": training(rows, 21, 6, SHUFFLE, split_batches=True, accumulation=2),
    "seedable sampler": training(rows, 10, 2, SHUFFLE, use_seedable_sampler=True, data_seed=3),
    "worker": training(rows, 13, 2, SHUFFLE | WORKER),
    "batch sampler": functools.partial(scripts.train, loader=scripts.batched_by_sampler),
    "iterable": training(Stream, 19, 4, accumulation=2),
    "iterable, whole rounds": training(Stream, 16, 4),
    "iterable, split": training(Stream, 21, 6, split_batches=True),
    "iterable, drop_last": training(Stream, 21, 4, {"drop_last": True}),
    "iterable, not dispatched": training(Stream, 19, 4, dispatch_batches=False),
    "dispatched": training(rows, 19, 4, SHUFFLE, dispatch_batches=True),
    "batch norm": training(rows, 16, 4, model=lambda: network(nn.BatchNorm1d(6), nn.Dropout())),
    "one cycle past its end": training(rows, 14, 2, one_cycle=True),
    "two models": scripts.two_models,
    "by hand": scripts.by_hand,
    "collectives": scripts.collectives,
    "like DDP": scripts.like_ddp,
    "second accelerator": scripts.second_accelerator,
}
CASES = [(name, ranks) for ranks in (1, 2) for name in [*SCRIPTS, "hooks", "language_model"]]
CASES.remove(("batch sampler", 1))  # Accelerate fails to prepare it.


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The results of a library on some processes, and the folder that it saved to."""

    @functools.cache
    def results(library, ranks):
        folder = tmp_path_factory.mktemp("saved")
        saving = {
            name: functools.partial(getattr(scripts, name), folder=folder)
            for name in ("hooks", "language_model")
        }
        chosen = {name: s for name, s in (SCRIPTS | saving).items() if (name, ranks) in CASES}
        return run(library, chosen, ranks), folder

    return results


@pytest.mark.parametrize(("name", "ranks"), CASES)
def test_same_batches_rates_metrics_and_weights(results, name, ranks):
    (ours, _), (theirs, _) = results("isotrain.accelerate", ranks), results("accelerate", ranks)
    assert_close(ours[name], theirs[name])


def test_hooks_resume_the_unbroken_run(results):
    for unbroken, resumed, _ in results("isotrain.accelerate", 2)[0]["hooks"]:
        assert_close(resumed, unbroken, tolerance=0)


@pytest.mark.parametrize(("layout", "data_ranks"), [("zero=3", 2), ("tp=2", 1)])
def test_unchanged_script_in_another_layout(results, tmp_path, layout, data_ranks):
    script = functools.partial(scripts.language_model, folder=tmp_path)
    resumed = functools.partial(script, resume_from=tmp_path / "state")
    ours = run("isotrain.accelerate", {0: script, 1: resumed}, 2, {"ISOTRAIN_LAYOUT": layout})
    expected = results("accelerate", data_ranks)[0]["language_model"]
    # transformers computes norms and the loss in float32.
    assert_close(ours[0][:data_ranks], expected, tolerance=1e-5)
    assert_close(ours[1][0]["weights"], ours[0][0]["weights"], tolerance=0)
    for folder in ("model", "pretrained"):
        assert_close(load_file(tmp_path / folder / "model.safetensors"), ours[0][0]["weights"], 0)


def test_resume_from_accelerates_own_checkpoint(results, tmp_path):
    theirs, folder = results("accelerate", 2)
    expected = theirs["language_model"][0]

    def script(lib):
        with pytest.warns(IsotrainWarning, match="random and sampler states are not read"):
            return scripts.language_model(lib, tmp_path, resume_from=folder / "state")

    ours = run("isotrain.accelerate", {0: script}, 2)[0][0]
    assert_close(ours["rates"], expected["rates"][4:])
    assert_close(ours["start"], load_file(folder / "state/model.safetensors"), tolerance=0)


def test_metrics_of_a_sized_stream_have_each_row_once():
    """Here Accelerate leaves the filling rows in."""
    script = training(SizedStream, 19, 4, dispatch_batches=False)
    for record in run("isotrain.accelerate", {0: script}, 2)[0]:
        assert [n for ids in record["metrics"][1:6:2] for n in ids] == list(range(19))
