"""The race's rows and table. Its times mean nothing here."""

import sys

import pytest
import torch

from tests.gpu import race


@pytest.mark.sim
def test_every_contender_trains_the_same_model():
    rows = race.race(small=True, seconds=400)
    assert [(row["name"], row.get("error")) for row in rows] == [(x, None) for x in race.CONTENDERS]
    for row in rows:
        assert row["tokens_per_s"] > 0 and row["notes"] == [] and "Llama" in row["model"]
        assert row["loss"] == pytest.approx(rows[0]["loss"], abs=2e-3)
    assert "failed" not in race.table(rows)


def test_contenders_that_run_out_of_time_become_rows():
    rows = race.race(small=True, seconds=0)
    assert all("did not finish" in row["error"] for row in rows)
    assert race.table(rows).count("| failed |") == len(race.CONTENDERS)


def test_a_contender_that_raises_reports_why():
    assert race._run(race.EAGER, small=False) == {"error": "RuntimeError: torch finds no GPU."}


def test_without_transformers_the_zoo_s_model_runs(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert (
        race._model(**race.SMALL)(input_ids=(ids := torch.ones(1, 4).long()), labels=ids).loss > 0
    )
    with torch.device("meta"):
        assert 1.0e9 < sum(p.numel() for p in race._model(**race.LARGE).parameters()) < 1.3e9


def test_contenders_take_turns_and_one_that_fails_is_not_run_again(monkeypatch):
    order = []

    def run(name, small, seconds):
        order.append(name)
        if name == race.COMPILED:
            return {"error": "OutOfMemoryError: no room"}
        speed, memory = (100, 50e9) if name == race.EAGER else (130 + len(order), 40e9)
        notes = ["a kernel\nstepped aside"] * (name == race.OURS)
        row = {"tokens_per_s": speed, "mfu": 0.4, "memory": memory, "loss": 11.0, "notes": notes}
        return {**row, "model": "Llama"}

    monkeypatch.setattr(race, "_in_new_process", run)
    lines = race.table(race.race(small=False, seconds=240)).splitlines()
    assert order == [*race.CONTENDERS, *race.CONTENDERS[:3] * 2]
    assert {
        "| isotrain | 136 | 40.0% | 40.0 GB | 11.000 | 3 |",
        "| Speed: isotrain / PyTorch | 1.36 | at least 1.30 | yes |",
        "| Memory: isotrain / PyTorch | 0.80 | at most 0.70 | no |",
        "| Speed: isotrain / PyTorch, compiled | unknown | at least 1.00 |  |",
        "- isotrain: a kernel stepped aside",
        "- PyTorch, compiled: OutOfMemoryError: no room",
    } <= set(lines)


def test_a_peak_is_given_only_for_a_gpu_that_has_it():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "RTX A1000"]
    assert [race.peak_flops(name) for name in names] == [989e12, None, 312e12, None]
