"""The splitting is real: what a rank stores and sends for one block follows each mode's formula."""

import pytest
import torch

from isotrain import models
from isotrain.sharding.sharded import local_elements
from tests.harness import run_engine

H, LENGTH, ROWS = 96, 24, 4
T = ROWS * LENGTH
WEIGHTS = 12 * H * H

# Elements for one block, with an MLP of 4H: weights held, activations saved, and sent in a step.
FORMULAS = {
    "tp=3": (WEIGHTS / 3, (4 + 12 / 3) * T * H, 8 * 2 / 3 * T * H),
    "tp=3,sp=true": (WEIGHTS / 3, 16 / 3 * T * H, 10 * 2 / 3 * T * H),
    "cp=3": (WEIGHTS, 16 / 3 * T * H, 2 / 3 * (6 * T * H + 2 * WEIGHTS)),
    "tp=4,tp_mode=2d": (WEIGHTS / 4, 16 / 4 * T * H, 3 / 4 * (7 * T * H + WEIGHTS)),
    "tp=8,tp_mode=2.5d,depth=2": (
        WEIGHTS / 4,
        16 / 8 * T * H,
        3 / 4 * (7 * T * H / 2 + WEIGHTS) + WEIGHTS / 4,
    ),
    "tp=8,tp_mode=3d": (WEIGHTS / 8, 16 / 8 * T * H, (39 * T * H + 3 * WEIGHTS) / 8),
}


def saved_elements(model, rows):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = model(**models.example_batch(model, rows, LENGTH))
    return sum(storages.values()) / 4, output.loss


def costs(engine, depth):
    model = engine.prepare(models.build("gpt2-nano", width=H, heads=6, depth=depth))
    held = sum(local_elements(weight).numel() for weight in model.parameters() if weight.ndim == 2)
    # Weights are saved too, but not more of them for more rows.
    twice, loss = saved_elements(model, 2 * ROWS)
    engine.backward(loss)
    engine.mesh.traffic.clear()
    once, loss = saved_elements(model, ROWS)
    engine.backward(loss)
    return torch.tensor(
        [held, twice - once, (engine.mesh.traffic["tp"] + engine.mesh.traffic["cp"]) / 4]
    )


@pytest.mark.cpu("on simulated GPUs, stock attention is unfused and saves its scores")
@pytest.mark.parametrize("layout", FORMULAS)
def test_one_more_block_costs_what_the_formulas_say(layout):
    for block in run_engine(lambda engine: costs(engine, 3) - costs(engine, 2), layout):
        held, saved, sent = block.tolist()
        assert held == FORMULAS[layout][0]
        # The formulas leave out biases, norms' weights and a few numbers for each token.
        assert (saved, sent) == pytest.approx(FORMULAS[layout][1:], rel=0.04)


def test_no_rank_holds_or_receives_all_the_logits():
    def case(engine):
        model = engine.prepare(models.build("gpt2-nano", vocab_size=4001, depth=2))
        engine.mesh.traffic.clear()
        output = model(**models.example_batch(model, ROWS, LENGTH))
        engine.backward(output.loss)
        table = local_elements(model.head.weight)
        return table.numel() // 32, output.logits.local.size(-1), engine.mesh.traffic["tp"] / 4

    tables, logits, sent = zip(*run_engine(case, "tp=2"), strict=True)
    assert tables == logits == (2001, 2000)
    # Four all-reduces for each block, one for the embedding and one for the head.
    assert sent[0] == pytest.approx(10 * T * 32, rel=0.01)


def test_ranks_of_a_ring_do_equal_work_under_a_causal_mask():
    def case(engine):
        model = engine.prepare(models.build("gpt2-nano", depth=2))
        logits = model(**models.example_batch(model, 1, LENGTH)).logits
        positions = logits.placement.region(logits.submesh.rank)[1]
        return sum(position + 1 for span in positions for position in range(*span))

    assert run_engine(case, "cp=3") == [sum(range(LENGTH + 1)) // 3] * 3
