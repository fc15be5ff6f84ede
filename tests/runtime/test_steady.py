"""Once steps repeat, ranks wait for one another once a step, and still notice when they differ."""

import contextlib
import itertools
import os
import signal
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from isotrain import Engine, IsotrainWarning
from isotrain.runtime import rollcall
from isotrain.runtime.group import Group
from tests.cases import sgd, table
from tests.harness import PlainPyTorch, RankFailure, assert_close, run_ranks, weights

STEPS, LATE = 9, 6
GLOO = {"ISOTRAIN_TRANSPORT": "gloo"}


class Stack(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.first, self.last = nn.Linear(5, 8), nn.Linear(8, 3)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(depth))

    def forward(self, x, mask=None, order=None):
        """Blocks in `order`. Block 1 is for the rows in `mask`, and not run if there are none."""
        x = self.first(x)
        for number in order or range(len(self.blocks)):
            if number != 1 or mask is None:
                x = x + self.blocks[number](x)
            elif mask.any():
                x = x + self.blocks[number](x) * mask[:, None]
        return self.last(x)


def nothing(*_):
    return {}


def train(engine, depth=4, options=nothing, before_update=nothing, after_update=nothing, root=None):
    """Six rows a step. The hooks get the engine, the step, the model or optimizer, and the rows."""
    torch.manual_seed(0)
    model = Stack(depth).double()
    loader = DataLoader([(x, y, n) for n, (x, y) in enumerate(table(6 * STEPS))], 6)
    model, optimizer, loader = engine.prepare(model, sgd(model.parameters()), loader)
    if root:
        engine.load_state(root, missing_ok=True)
    seen = []
    for step, (x, y, numbers) in enumerate(loader):
        seen.append(engine.backward(F.cross_entropy(model(x, **options(step, numbers)), y)))
        seen.append(before_update(engine, step, model, optimizer))
        engine.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        seen.append(after_update(engine, step, model, optimizer))
    return seen, weights(model)


def soon_steady(function):
    def run():
        with mock.patch.object(rollcall, "STEADY_AFTER", 3):
            return function()

    return run


@contextlib.contextmanager
def counting_waits():
    """Yields a list that gets an entry whenever this rank waits for others on the host."""
    waits = []

    def counted(name):
        original = getattr(Group, name)

        def call(group, *args):
            waits.extend([name] * (group.size > 1))
            return original(group, *args)

        return mock.patch.object(Group, name, call)

    with contextlib.ExitStack() as stack:
        for name in ("gather_numbers", "gather_objects", "broadcast_object", "barrier"):
            stack.enter_context(counted(name))
        yield waits


def test_a_steady_step_waits_once_at_any_depth(tmp_path):
    def count(zero, depth, view="local"):
        with counting_waits() as waits:
            marks = []

            def mark(*_):
                marks.append(len(waits))
                return {}

            result = train(
                Engine(f"zero={zero}", view=view), depth, after_update=mark, root=tmp_path
            )
        assert_close(result, train(PlainPyTorch(), depth))
        return marks[-1] - marks[-2]

    # Under zero=1 any rank may read a gradient alone, so clipping and the update wait too. Under
    # zero=3 one may have run other blocks, so the global view's sum over rows does.
    expected = {
        (0, 2): 1,
        (3, 2): 1,
        (3, 5): 1,
        (1, 2): 3,
        (2, 2, "global"): 1,
        (3, 2, "global"): 2,
    }
    counts = run_ranks(soon_steady(lambda: {case: count(*case) for case in expected}), 2)
    assert counts == [expected] * 2


def late(hook):
    return lambda *given: hook(*given) if any(x is LATE for x in given[:2]) else {}


def evaluate(engine, step, model, _):
    with torch.no_grad():
        return model(torch.ones(2, 5, dtype=torch.float64, device=engine.device))


def evaluate_on_last_rank(engine, step, model, _):
    if engine.process_index == engine.num_processes - 1:
        engine.seen_alone = evaluate(engine, step, model, _)
    return {}


def evaluate_and_wait(engine, *given):
    evaluate_on_last_rank(engine, *given)
    getattr(engine, "wait_for_everyone", nothing)()
    return {}


DEPARTURES = {
    "one rank runs a block": {"options": late(lambda _, rows: {"mask": rows % 6 == 0})},
    "one rank skips a block": {"options": late(lambda _, rows: {"mask": rows % 6 < 3})},
    "all stop early": {"options": late(lambda *_: {"order": [0, 1]})},
    "all go another way": {"options": late(lambda *_: {"order": [2, 1, 1, 0, 3]})},
    "all evaluate": {"before_update": late(evaluate), "after_update": late(evaluate)},
    "one evaluates": {"after_update": late(evaluate_on_last_rank)},
    "one evaluates before the update": {"before_update": late(evaluate_and_wait)},
}


@pytest.mark.parametrize(("ranks", "env"), [(2, GLOO), (3, None)])
def test_ranks_may_depart_from_a_steady_step(ranks, env):
    def results(make_engine):
        found = {}
        for name, hooks in DEPARTURES.items():
            engine = make_engine()
            found[name] = train(engine, **hooks), getattr(engine, "seen_alone", None)
        return found

    case = soon_steady(lambda: results(lambda: Engine("zero=3")))
    assert_close(run_ranks(case, ranks, env=env, timeout=60)[-1], results(PlainPyTorch))


def on_second_rank(action):
    return late(lambda engine, *given: action(engine, *given) if engine.process_index else {})


@pytest.mark.parametrize(
    ("zero", "action", "message"),
    [
        (
            2,
            lambda engine, *_: engine.wait_for_everyone(),
            r"rank 0: clip_grad_norm_ at \S+:\d+\n  rank 1: wait_for_everyone at \S+:\d+",
        ),
        (3, evaluate, r"(?s)rank 1: reading sharded weights at .*call engine.wait_for_everyone"),
        (0, lambda *given: given[3].param_groups[0].update(lr=0.5), "settings differ between"),
    ],
)
def test_ranks_that_differ_in_a_steady_step_get_an_error(zero, action, message):
    def case():
        train(Engine(f"zero={zero}"), before_update=on_second_rank(action))

    with pytest.raises(RankFailure, match=message):
        run_ranks(soon_steady(case), 2, timeout=60)


def test_sigterm_to_one_rank_saves_after_the_next_backward_pass(tmp_path):
    def case():
        terminate = on_second_rank(lambda *_: os.kill(os.getpid(), signal.SIGTERM))
        with pytest.raises(SystemExit):
            train(Engine("zero=3"), after_update=terminate, root=tmp_path)

    run_ranks(soon_steady(case), 2, timeout=60)
    assert [folder.name for folder in tmp_path.glob("step-*")] == [f"step-{LATE + 2:08}"]


def noisy(engine, batches=iter, between=nothing):
    """Five rows a step, so that the ranks have different numbers of them."""
    torch.manual_seed(0)
    model = Stack(2).double()
    loader = DataLoader(table(15 if batches is itertools.cycle else 5 * STEPS), 5)
    model, optimizer, loader = engine.prepare(model, sgd(model.parameters()), loader)
    for (x, y), step in zip(batches(loader), range(STEPS), strict=False):
        noise = torch.randn(len(x), 5, dtype=torch.float64)
        assert noise.untyped_storage().nbytes() == noise.nbytes
        engine.backward(F.cross_entropy(model(x + noise * torch.rand(())), y))
        optimizer.step()
        optimizer.zero_grad()
        between(engine, step, model, x)
    return weights(model), torch.rand(())


@torch.no_grad()
def sample_until_all_end(engine, step, model, x):
    """As `generate` does. The ranks stop after different numbers of draws."""
    chances = model(x).softmax(1)
    running = torch.multinomial(chances, 1) >= 0
    while running.any():
        running &= torch.multinomial(chances, 1) > 0


def draw_on_first_rank(engine, *_):
    return torch.rand(7) if engine.is_main_process else None


def test_the_random_stream_does_not_split():
    def case():
        for options in (
            {"batches": itertools.cycle},
            {"between": sample_until_all_end},
            {"between": draw_on_first_rank},
        ):
            assert_close(noisy(Engine(), **options), noisy(PlainPyTorch(), **options))
        # The first such draw, if it comes late, is noticed a step after.
        with pytest.warns(IsotrainWarning, match="some ranks drew more random numbers"):
            return noisy(Engine(), between=late(draw_on_first_rank))[1]

    first, second = run_ranks(soon_steady(case), 2, timeout=60)
    assert first == second == noisy(PlainPyTorch(), between=late(draw_on_first_rank))[1]
