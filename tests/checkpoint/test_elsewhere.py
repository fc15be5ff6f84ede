"""Checkpoints in a named folder, from one process alone, from other programs and older releases."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import isotrain
from isotrain.errors import InputError, IsotrainError, IsotrainWarning
from isotrain.formats import open_checkpoint
from isotrain.formats.convert import Options, convert
from isotrain.formats.native import NativeWriter
from tests.checkpoint.runs import Box, build, from_step, one_step, train
from tests.harness import DEVICE, PlainPyTorch, assert_close, run_engine, run_ranks, weights

VERSION_1 = Path(__file__).with_name("version1")


@pytest.mark.quick
def test_a_version_1_checkpoint_resumes():
    """It was saved by `train(stop=3)` at dp=2,zero=3. Never write it again."""
    (resumed,) = run_engine(lambda engine: train(engine, load=VERSION_1), "dp=1")
    assert_close(resumed, from_step(train(PlainPyTorch()), 3), 1e-6)


def test_a_checkpoint_that_was_copied_through_the_writer_resumes(tmp_path):
    reader = open_checkpoint(VERSION_1)
    writer = NativeWriter(tmp_path, reader.contents)
    for name in writer.order:
        writer.write(name, reader.read(name))
    writer.finish()

    def case():
        assert_close(train(isotrain.Engine(), tmp_path), train(isotrain.Engine(), VERSION_1), 0)

    run_ranks(case, 1)


def test_the_main_process_saves_alone_where_it_holds_everything(tmp_path):
    (tmp_path / "hook.txt").write_text("mine")

    def case():
        engine = isotrain.Engine("zero=0")
        model, optimizer, *_ = build(engine)
        for _ in range(2):
            one_step(engine, model, optimizer)
            if engine.is_main_process:
                engine.checkpointer.save_to(tmp_path, engine.step, alone=True)
        one_step(engine, model, optimizer)
        expected = weights(model)

        engine = isotrain.Engine("zero=1")
        model, optimizer, *_ = build(engine, seed=1)
        engine.load_state(tmp_path)
        assert engine.step == 2
        one_step(engine, model, optimizer)
        assert_close(weights(model), expected)
        if engine.is_main_process:
            with pytest.raises(IsotrainError, match=r"zero=1.*on every process"):
                engine.checkpointer.save_to(tmp_path, engine.step, alone=True)

    run_ranks(case, 2)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors", ".txt"]


def three_steps(engine, model, optimizer, scheduler):
    for _ in range(3):
        one_step(engine, model, optimizer)
        scheduler.step()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("writer", ["torch.save", "dcp"])
def test_a_plain_pytorch_checkpoint_resumes_with_no_conversion(tmp_path, writer):
    plain, path = PlainPyTorch(), tmp_path / "saved.pt"
    model, optimizer, _, scheduler = build(plain)
    for _ in range(2):
        three_steps(plain, model, optimizer, scheduler)
    state = {"scheduler": scheduler.state_dict()}
    if writer == "dcp":
        state["model"], state["optimizer"] = get_state_dict(model, optimizer)
        dcp.save(state, checkpoint_id=path, no_dist=True)
    else:
        # Here the optimizer's state is by position.
        torch.save(state | {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    three_steps(plain, model, optimizer, scheduler)

    def case(engine):
        model, optimizer, _, scheduler = build(engine, seed=1)
        with pytest.warns(IsotrainWarning, match="left unchanged: .*loader"):
            engine.load_state(path)
        assert engine.step == 6
        three_steps(engine, model, optimizer, scheduler)
        return weights(model)

    assert_close(run_engine(case, "dp=2,zero=3")[0], weights(model))


def test_weights_alone_are_no_state_to_resume_from(tmp_path):
    def case(engine):
        model, *_ = build(engine)
        engine.save_model(model, tmp_path)
        for path in (tmp_path, tmp_path / "model.safetensors"):
            with pytest.raises(InputError, match="load_weights"):
                engine.load_state(path)
        # A run may export into its root before it has ever saved there.
        assert engine.load_state(tmp_path, missing_ok=True) is None

    run_engine(case, "dp=1")


def test_weights_that_another_program_saved_untied_do_not_fill_a_tied_model(tmp_path):
    saved = build(PlainPyTorch())[0].state_dict()
    saved["head.weight"] = saved["head.weight"].clone()
    saved["head.weight"][-1, -1] += 1
    torch.save({"model": saved}, tmp_path / "saved.pt")

    def case(engine):
        build(engine)
        with pytest.raises(InputError, match=r"tied here but not.*\s+embed.weight and head.weight"):
            engine.load_state(tmp_path / "saved.pt")

    run_engine(case, "dp=2,zero=3")


def test_a_fresh_object_gets_all_the_state_that_another_format_flattened(tmp_path):
    state = {"best": [{"loss": 0.5, "at": torch.ones(2)}, {"loss": 0.7}], "seen": {"rows": 9}}
    model = build(PlainPyTorch())[0]
    torch.save({"model": model.state_dict(), "object": state}, tmp_path / "saved.pt")

    def case(engine):
        build(engine)
        engine.register_for_checkpointing(box := Box({"best": [], "seen": {}, "new": 1}))
        with pytest.warns(IsotrainWarning, match="left unchanged: object.new"):
            engine.load_state(tmp_path / "saved.pt")
        assert_close(box.state, state | {"new": 1}, 0)

    run_engine(case, "dp=1")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_run_resumes_after_a_trip_through_dcp(tmp_path):
    saved = VERSION_1
    if DEVICE != "cpu":  # That one has no state for the device's generator.
        run_engine(lambda engine: train(engine, save=tmp_path, stop=3), "dp=2,zero=3")
        saved = tmp_path / "step-00000003"
    convert(saved, tmp_path / "dcp", Options("dcp"))
    convert(tmp_path / "dcp", tmp_path / "back", Options("isotrain"))

    def case():
        expected = train(isotrain.Engine(), saved)
        for name in ("dcp", "back"):
            assert_close(train(isotrain.Engine(), tmp_path / name), expected, 0)

    run_ranks(case, 1)
