import itertools
import weakref
from collections import deque

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, default_collate

from isotrain import Layout, models
from isotrain.parallel.pipeline.schedules import Action, Exchange, programs_for
from isotrain.parallel.pipeline.stages import balance
from tests.cases import (
    classify,
    gpt2,
    language,
    llama,
    mlp,
    own_loss,
    sentences,
    table,
    training,
)
from tests.engine.test_losses import FORMS
from tests.engine.test_models import normalised
from tests.harness import DEVICE, RankFailure, assert_same, expecting_warning, on_device, run_engine

STEP = {"forward": 1, "backward": -1}
BEFORE = {"backward": "forward", "weights": "backward"}
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble")


@pytest.mark.quick
def test_the_plain_loop():
    assert_same(training(), "pp=2", "pp=2,micro=3", "pp=3,micro=2", "dp=2,pp=2,micro=2,zero=3")


@pytest.mark.parametrize("plain", [True, False])
def test_any_loss(plain):
    names = [name for name in FORMS if name != "optional term"]
    cases = {
        n: training(loss=FORMS[n], data=lambda: table(14), epochs=1, plain=plain) for n in names
    }
    assert_same(lambda engine: {n: case(engine) for n, case in cases.items()}, "pp=2,micro=2")


@pytest.mark.parametrize("make", [llama, gpt2])
def test_transformers_with_tied_weights(make):
    def four():
        return make(4)

    assert_same(language(four), "pp=2", "pp=2,micro=2", "pp=3,micro=4", tolerance=1e-5)
    layouts = [f"pp=2,micro=3,schedule={schedule}" for schedule in SCHEDULES]
    layouts += ["pp=4,micro=4,schedule=zero-bubble,recompute=full"]
    layouts += [f"dp=2,pp=2,micro=2,zero=3,schedule={schedule}" for schedule in SCHEDULES[1:]]
    assert_same(language(four, plain=False), *layouts, tolerance=1e-5)


def test_the_sequence_length_may_change_each_step():
    def data():
        batches = [default_collate(sentences(4, width)) for width in (9, 14, 5, 9)]
        return DataLoader(batches, None)

    for plain in (True, False):
        assert_same(
            training(llama, own_loss, data, epochs=1, plain=plain), "pp=2,micro=2", tolerance=1e-5
        )


def test_evaluation_gives_plain_tensors_on_every_rank():
    def case(engine):
        model = engine.prepare(llama(4)).eval()
        with torch.no_grad():
            output = model(**on_device(default_collate(sentences(5))))
            tokens = model.generate(
                torch.tensor([[5, 6]], device=DEVICE), max_new_tokens=3, use_cache=False
            )
        assert type(output.logits) is torch.Tensor
        return output.logits, output.loss, tokens

    assert_same(case, "pp=2", "pp=2,micro=2", tolerance=1e-5)


def test_batch_norm_statistics_reach_every_stage():
    assert_same(training(normalised), "pp=2", "dp=2,pp=2")


class Skipping(nn.Module):
    """The first block's output goes to every later block, and to the result."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Bilinear(5, 5, 5) for _ in range(4))
        self.head = nn.Linear(5, 3)
        self.double()

    def forward(self, x):
        x = early = self.blocks[0](x, x).tanh()
        for block in self.blocks[1:]:
            x = block(x, early).tanh()
        return self.head(x + early)


def test_skip_connections_are_carried():
    assert_same(training(Skipping), "pp=4,micro=2")
    assert_same(
        training(Skipping, plain=False), "pp=2,micro=3,schedule=interleaved", "pp=4,micro=3"
    )


class Stashing(nn.Linear):
    def forward(self, x):
        self.stashed = super().forward(x)
        return self.stashed.tanh()


def test_a_skip_connection_that_cannot_be_carried_is_refused_by_name():
    def model():
        return nn.Sequential(Stashing(5, 3), nn.Linear(3, 3)).double()

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]) + model[0].stashed, batch[1])

    with pytest.raises(RankFailure, match="the block '0' stored instead of returning"):
        run_engine(training(model, loss), "pp=2")


@pytest.mark.parametrize(
    ("case", "layout", "message"),
    [
        (training(), "pp=4", "has 3 blocks to cut at. Use pp=3"),
        (training(), "pp=2,schedule=interleaved", "Use schedule=1f1b"),
        (
            training(loss=lambda m, b: classify(m, b) / classify(m, b).item(), plain=False),
            "pp=2,micro=2",
            "at different micro-batches",
        ),
    ],
)
def test_refusals(case, layout, message):
    with pytest.raises(RankFailure, match=message):
        run_engine(case, layout)


def test_1f1b_holds_fewer_micro_batches_than_gpipe():
    def case(engine):
        model, saved, most = engine.prepare(mlp()), weakref.WeakValueDictionary(), 0

        def pack(tensor):
            nonlocal most
            kept = tensor.detach()
            saved[id(kept)] = kept
            most = max(most, len(saved))
            return kept

        for _ in range(2):
            most = 0
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept):
                engine.forward_backward(
                    lambda part: classify(model, part), on_device(table(8).tensors)
                )
        return most

    (gpipe, _), (steady, _) = (
        run_engine(case, f"pp=2,micro=8,schedule={name}") for name in ("gpipe", "1f1b")
    )
    assert gpipe / steady == 8 / 2


def test_a_stage_sends_its_activations_once_each_way():
    def case(engine):
        model = engine.prepare(gpt2(4))
        model.lm_head.weight.requires_grad_(False)
        engine.forward_backward(
            lambda part: own_loss(model, part), on_device(default_collate(sentences(8)))
        )
        return engine.mesh.traffic["pp"]

    assert run_engine(case, "pp=2,micro=4") == [8 * 12 * 32 * 4] * 2


@pytest.mark.quick
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("forward_only", [False, True])
def test_no_schedule_deadlocks_where_a_send_ends_only_when_it_is_received(schedule, forward_only):
    for ranks, parts in itertools.product(range(2, 9), [*range(1, 19), 24, 31, 32, 64]):
        layout = Layout(pp=ranks, schedule=schedule)
        queues = [deque(program) for program in programs_for(layout, parts, forward_only)]
        last = ranks * (2 if schedule == "interleaved" else 1) - 1
        done, passed = set(), set()

        def advance(queue, queues=queues, last=last, done=done, passed=passed):
            if isinstance(entry := queue[0], Exchange):
                # A message passes only while both of its ranks are in the batch that has it.
                batches = [other[0] for other in queues if other and type(other[0]) is Exchange]
                offered = {message for batch in batches for message in batch.sends}
                passed.update(offered.intersection(entry.receives))
                if not passed.issuperset(entry.sends + entry.receives):
                    return False
                assert all(m._replace(stage=m.stage - STEP[m.kind]) in done for m in entry.sends)
            else:
                is_fed = entry.kind in STEP and 0 <= entry.stage - STEP[entry.kind] <= last
                assert (entry in passed) == is_fed
                assert entry.kind == "forward" or entry._replace(kind=BEFORE[entry.kind]) in done
                assert entry not in done
                done.add(entry)
            return queue.popleft()

        while any([advance(queue) for queue in queues if queue]):  # noqa: C419
            pass
        assert not any(queues), (ranks, parts)
        kinds = 1 if forward_only else 3 if schedule == "zero-bubble" else 2
        assert len(done) == parts * (last + 1) * kinds


@pytest.mark.quick
def test_1f1b_pairs_each_send_with_the_next_receive():
    first, _ = programs_for(Layout(pp=2), 4)
    steady = [entry for entry in first if isinstance(entry, Exchange)][3:-1]
    assert steady == [
        Exchange((Action("forward", part + 1, 1),), (Action("backward", part, 0),))
        for part in (1, 2)
    ]


@pytest.mark.quick
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_no_action_waits_for_a_receive_that_it_does_not_need(schedule):
    for program in programs_for(Layout(pp=4, schedule=schedule), 8):
        for entry, following in itertools.pairwise(program):
            if isinstance(entry, Exchange) and not entry.sends and isinstance(following, Action):
                assert following in entry.receives


@pytest.mark.quick
def test_stages_are_balanced_by_cost():
    assert balance([1, 1, 1, 1], 2) == [0, 0, 1, 1]
    assert balance([1, 1, 1, 1, 1, 4], 2) == [0, 0, 0, 0, 1, 1]
    assert balance([9, 1, 1, 1], 3) == [0, 1, 2, 2]


def zoo(name, plain=True, **settings):
    def make():
        torch.manual_seed(0)
        return models.build(name, **settings).double()

    def data():
        batch = models.example_batch(make(), 7)
        return DataLoader(
            [{key: value[row] for key, value in batch.items()} for row in range(7)], 5
        )

    return training(make, own_loss, data, epochs=1, plain=plain)


@pytest.mark.parametrize("name", ["gpt2", "bert", "vit", "mixer", "moe", "widenet"])
def test_the_zoo(name):
    options = {"capacity_factor": None} if name == "widenet" else {}
    assert_same(zoo(f"{name}-nano", **options), "pp=2,micro=2", "dp=2,zero=3")
    assert_same(
        zoo(f"{name}-nano", plain=False, **options),
        "pp=2,micro=3,schedule=interleaved",
        "dp=2,micro=2",
    )


@pytest.mark.parametrize("make", [llama, gpt2])
def test_with_tensor_and_context_parallelism(make):
    plain = ["tp=2,pp=2,micro=2", "cp=2,pp=2", "dp=2,tp=2,pp=2,zero=3"]
    assert_same(language(make), *plain, tolerance=1e-5)
    scheduled = [
        "tp=2,sp=true,pp=2,micro=2,recompute=full",
        "tp=2,pp=2,micro=3,schedule=zero-bubble",
    ]
    scheduled += [
        "cp=2,pp=2,micro=2,schedule=zero-bubble",
        "tp=4,tp_mode=2d,pp=2,micro=2,schedule=zero-bubble",
    ]
    scheduled += ["dp=2,tp=2,pp=2,zero=3,micro=2"]
    assert_same(language(make, plain=False), *scheduled, tolerance=1e-5)


def test_a_capacity_warns_in_the_plain_loop_too():
    run_engine(expecting_warning(zoo("widenet-nano"), "capacity depends"), "pp=2,micro=2")
