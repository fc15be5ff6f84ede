import json
import logging
import math
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import isotrain
from isotrain.tracking import Trackers
from tests.harness import run_ranks


def records(folder):
    lines = (folder / "metrics.jsonl").read_text("utf-8").splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


@pytest.mark.quick
def test_json_lines_are_plain_json_and_written_at_once(tmp_path):
    trackers = Trackers(None, tmp_path / "run")
    loss = torch.tensor(0.5, dtype=torch.bfloat16, requires_grad=True)
    trackers.log({"loss": loss, "eval": {"f1": np.float32(2), "by": torch.ones(2)}}, np.int64(3))
    trackers.log({"loss": math.nan, "text": 'é\n"', "step": 9}, step=4)
    first, second = records(tmp_path / "run")
    assert first.pop("timestamp") <= second.pop("timestamp")
    assert first == {"step": 3, "loss": 0.5, "eval/f1": 2.0, "eval/by": [1.0, 1.0]}
    assert second == {"step": 4, "loss": "NaN", "text": 'é\n"', "logged/step": 9}
    trackers.close()


@pytest.mark.quick
def test_json_lines_carry_on_after_a_killed_run(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"ste')
    trackers = Trackers("jsonl", tmp_path)
    trackers.log({}, 2)
    trackers.close()
    first, _, last = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert (json.loads(first)["step"], json.loads(last)["step"]) == (1, 2)


def test_tensorboard_reads_its_files_back(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    trackers = Trackers("TensorBoard, jsonl", tmp_path)
    trackers.log_settings({"lr": 0.1, "layout": isotrain.Layout(tp=2), "resume": None})
    for step in (1, 2):
        trackers.log({"train": {"loss": torch.tensor(1 / step)}, "sample": "hello"}, step)
    with pytest.warns(UserWarning, match="cannot record 'odd'"):
        trackers.log({"odd": object()}, 3)
    trackers.close()

    events = EventAccumulator(str(tmp_path)).Reload()
    assert [(e.step, e.value) for e in events.Scalars("train/loss")] == [(1, 1.0), (2, 0.5)]
    assert events.Tensors("sample/text_summary")[0].tensor_proto.string_val == [b"hello"]
    assert b"tp=2" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert len(records(tmp_path)) == 3


@pytest.mark.parametrize("variable", ["", "chosen"])
def test_wandb_offline(tmp_path, variable):
    def log():
        trackers = Trackers("wandb", tmp_path / "logs")
        trackers.open("project", {"wandb": {"name": "first-try"}})
        trackers.log_settings({"learning_rate": 0.125})
        trackers.log({"train": {"loss": torch.tensor(0.375)}}, 7)
        trackers.close()

    folders = {f"WANDB_{kind}_DIR": tmp_path / kind for kind in ("CACHE", "CONFIG", "DATA")}
    folders |= {"WANDB_DIR": tmp_path / variable} if variable else {}
    run_ranks(log, 1, env={"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **folders})
    (file,) = tmp_path.glob(f"{variable or 'logs'}/wandb/offline-run-*/*.wandb")
    for text in ("first-try", "learning_rate", "0.125", "train/loss", "0.375"):
        assert text.encode() in file.read_bytes()


@pytest.mark.parametrize("experiment", ["", "chosen"])
def test_mlflow_offline(tmp_path, experiment):
    def log():
        trackers = Trackers("mlflow", tmp_path)
        (tracker,) = trackers.open("project")
        trackers.log_settings({"lr": 0.1})
        trackers.log_settings({"lr": 0.2})
        for step in (1, 2):
            trackers.log({"acc@5": torch.tensor(step / 4)}, step)
        trackers.log({"eval/": {"loss": 1}, "norm/": 1, "./a/./b.txt": 1, "../c": 1, "": 1}, 3)
        trackers.close()

        client = sys.modules["mlflow"].MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
        run = client.get_run(tracker.tracker.info.run_id)
        history = client.get_metric_history(run.info.run_id, "acc_5")
        name = client.get_experiment(run.info.experiment_id).name
        assert run.data.metrics.keys() == {"acc_5", "eval/loss", "norm", "a/b.txt", "_/c", "_"}
        assert run.data.tags["lr"] == "0.2"
        return name, run.info.status, run.data.params, [(m.step, m.value) for m in history]

    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_TRACKING_URI": ""}
    assert run_ranks(log, 1, env=quiet | {"MLFLOW_EXPERIMENT_NAME": experiment}) == [
        (experiment or "project", "FINISHED", {"lr": "0.1"}, [(1, 0.25), (2, 0.5)])
    ]


class Recorder(isotrain.Tracker):
    def __init__(self):
        self.calls = []

    def log(self, values, step=None):
        self.calls.append((values, step))

    def close(self):
        self.calls.append("closed")


@pytest.mark.quick
@pytest.mark.parametrize("is_main", [True, False])
def test_only_the_main_process_writes(tmp_path, is_main):
    own = Recorder()
    trackers = Trackers([own, "jsonl"], tmp_path / "run", is_main)
    trackers.log({"loss": torch.ones(1)}, 1)
    trackers.close()
    trackers.close()
    assert own.calls == ([({"loss": 1.0}, 1), "closed"] if is_main else [])
    assert (tmp_path / "run").exists() == is_main


@pytest.mark.quick
def test_a_failing_tracker_warns_once_and_the_others_carry_on(tmp_path, monkeypatch):
    clock, own = [0], Recorder()
    monkeypatch.setattr("isotrain.tracking.trackers.time", Mock(monotonic=lambda: clock[0]))

    class Down(Recorder):
        def log(self, values, step=None):
            self.calls.append(step)
            clock[0] += values["delay"]
            raise ConnectionError("no answer")

        def close(self):
            raise ConnectionError("no answer")

    (tmp_path / "file").touch()
    trackers = Trackers(["jsonl", down := Down(), own], tmp_path / "file")
    with pytest.warns(isotrain.IsotrainWarning) as caught:
        for step, delay in enumerate([0, 10, 0, 0]):
            trackers.log({"delay": delay}, step)
            clock[0] += 100
        trackers.close()
    assert [str(warning.message).split(":")[0] for warning in caught] == [
        "The tracker jsonl could not start, and records nothing",
        "The tracker Down could not record some values",
        "The tracker Down could not close",
    ]
    assert (down.calls, len(own.calls)) == ([0, 1, 3], 5)


@pytest.mark.quick
def test_mistakes_are_named(monkeypatch):
    with pytest.raises(isotrain.InputError, match="Did you mean 'wandb'"):
        Trackers("wanbd", is_main=False)
    with pytest.raises(isotrain.InputError, match=r"instances of isotrain\.Tracker"):
        Trackers([Recorder])
    with pytest.raises(isotrain.InputError, match="names with values"):
        Trackers().log(0.5)
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(isotrain.InputError, match=r"pip install 'isotrain\[wandb\]'"):
        Trackers("wandb")


def test_logger_knows_ranks(tmp_path):
    def write():
        torch.distributed.init_process_group("gloo")
        handler = logging.FileHandler(tmp_path / "log")
        handler.setFormatter(logging.Formatter("%(funcName)s %(rank)s: %(message)s"))
        logger = isotrain.get_logger("train", "info")
        logger.logger.addHandler(handler)
        logger.info("step %d", 1)
        logger.debug("hidden", main_process_only=False)
        for _ in range(2):
            logger.warning_once("once")
        logger.info("100%", in_order=True)

    run_ranks(write, 3)
    assert (tmp_path / "log").read_text().splitlines() == [
        "write 0: step 1",
        "write 0: once",
        *(f"write {rank}: [rank {rank}] 100%" for rank in range(3)),
    ]
