"""Predictions against real ranks, and against closed formulas."""

import functools

import pytest
import torch
from torch import nn

from isotrain import Layout, models
from isotrain.cli.trials import Trial
from isotrain.planner.sample import Sample
from isotrain.planner.workload import Stepper
from tests.cases import llama
from tests.harness import run_ranks
from tests.planner.workloads import costs, nano, predict, small, text


def predicted_and_measured(build, sample, layouts, precision="fp32"):
    model = costs(build, sample, precision)
    trials = [Trial(build, sample, model.workload.loss, layout, precision) for layout in layouts]
    ranks = Layout.parse(layouts[0]).processes
    measured = run_ranks(lambda: [trial.footprint() for trial in trials], ranks)[0]
    return zip((predict(model, layout) for layout in layouts), measured, strict=True)


TWO = [
    *(f"dp=2,zero={stage}" for stage in range(4)),
    *("dp=2,zero=3,micro=2", "tp=2,recompute=full", "tp=2,sp=true", "cp=2,recompute=selective"),
    *("pp=2,micro=3", "pp=2,micro=2,schedule=interleaved", "pp=2,micro=2,schedule=zero-bubble"),
]
FOUR = [
    "dp=4,zero=2,replicas=2",
    "tp=4,tp_mode=2d",
    "dp=2,pp=2,zero=2,micro=2,schedule=zero-bubble",
    "tp=2,sp=true,pp=2",
    *("dp=4,zero=1,replicas=2", "dp=2,pp=2,micro=2", "dp=2,cp=2,zero=3,micro=2"),
    "cp=2,pp=2,micro=2,schedule=zero-bubble",
]


@pytest.mark.parametrize(
    ("build", "layouts", "precision"),
    [
        (functools.partial(llama, 4), TWO, "fp32"),
        (nano, FOUR, "fp32"),
        (nano, ["dp=2,zero=3", "tp=2"], "bf16,weights=half"),
        (nano, ["dp=2,zero=3", "cp=2,micro=2", "cp=2,recompute=full"], "bf16"),
    ],
    ids=["two ranks", "four ranks", "half weights", "autocast"],
)
def test_predicted_bytes_are_the_counted_ones(build, layouts, precision):
    results = predicted_and_measured(build, text(8, 12), layouts, precision)
    for prediction, (_, sent) in results:
        counted = sent[:: len(sent) // prediction.layout.pp]
        assert counted[0], prediction.layout
        assert prediction.sent_by_stage == counted, prediction.layout


def test_experts_traffic_is_that_of_even_routing():
    build = functools.partial(models.build, "moe-nano")
    ((prediction, (_, sent)),) = predicted_and_measured(build, text(8, 32), ["dp=2,ep=2"])
    assert prediction.sent["dp"] == sent[0]["dp"]
    assert prediction.sent["ep"] == pytest.approx((sent[0]["ep"] + sent[1]["ep"]) / 2, rel=0.1)


def test_peak_memory_is_near_the_allocators():
    layouts = ["dp=2", "dp=2,zero=0", "dp=2,zero=3,recompute=full", "tp=2", "pp=2,micro=2"]
    # The first only warms the libraries up.
    _, *results = predicted_and_measured(small, text(8, 64), layouts)
    for prediction, (peak, _) in results:
        assert prediction.peak_bytes == pytest.approx(peak, rel=0.12), prediction.layout


def test_zero_1_holds_the_last_steps_gradient_shard_through_the_forward_pass():
    layouts = ["dp=2", "dp=2,zero=1", "dp=2,zero=2"]
    _, (one, (one_peak, _)), (two, (two_peak, _)) = predicted_and_measured(
        small, text(16, 64), layouts
    )
    assert one.peak_bytes - two.peak_bytes == pytest.approx(one_peak - two_peak, rel=0.25)


@pytest.mark.quick
def test_flops_are_the_textbooks_and_divide_over_tensor_ranks():
    workload = costs(small, text(2, 64)).workload

    def flops(layout):
        calls = workload.trace(Layout.parse(layout), 2).calls
        return sum(s.forward.work.flops + s.backward.work.flops for _, s in calls)

    products = 6 * 128 * (4 * 12 * 160**2 + 160 * 1024)
    causal_attention = 4 * 7 * 128 * 64 * 160
    assert flops("") == products + causal_attention
    assert flops("tp=2") == flops("") // 2


@pytest.mark.quick
def test_a_deep_models_blocks_are_copied_not_run():
    build = functools.partial(models.build, "gpt2-nano", depth=30)
    trace = costs(build, text(2, 8)).workload.base
    assert len(trace.ran) == 2
    assert [block for block, _ in trace.calls if block] == [f"blocks.{n}" for n in range(30)]


def test_the_bubble_is_the_schedules():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(4096, 4096)) for _ in range(32)))
    sample = Sample.of(torch.zeros(1, 4096, 4096, requires_grad=True), 16)
    model = costs(lambda: model, sample, on_gpu=True)

    def bubble(schedule):
        prediction = predict(model, f"pp=4,micro=8,schedule={schedule}")
        return prediction.time["bubble"] / prediction.time["compute"]

    assert bubble("gpipe") == pytest.approx(3 / 8, rel=0.1)
    assert bubble("1f1b") == pytest.approx(3 / 8, rel=0.1)
    assert bubble("interleaved") == pytest.approx(3 / 16, rel=0.2)
    assert bubble("zero-bubble") < bubble("1f1b") / 2


@pytest.mark.quick
def test_zero_shards_what_its_stage_says_and_frozen_weights_have_no_state():
    model = costs(small, text(8, 8))
    whole = 4 * model.workload.parameters
    for stage, weights, state in ((0, 1, 2), (1, 1, 0.5), (3, 0.25, 0.5)):
        memory = predict(model, f"dp=4,zero={stage}").memory
        assert memory["weights"] == pytest.approx(weights * whole, rel=0.01)
        assert memory["optimizer"] == pytest.approx(state * whole, rel=0.01)

    def frozen():
        made = small().requires_grad_(False)
        made.norm.requires_grad_(True)
        return made

    prediction = predict(costs(frozen, text(8, 8)), "dp=2,zero=0")
    assert prediction.memory["optimizer"] == 2 * prediction.sent["dp"] == 2 * 4 * 320


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kind", "options", "states"),
    [
        (torch.optim.SGD, {}, 0),
        (torch.optim.SGD, {"momentum": 0.9}, 1),
        (torch.optim.Adam, {"amsgrad": True}, 3),
        (torch.optim.Adafactor, {}, 1 / 64),
    ],
)
def test_an_optimizers_state_is_found_without_touching_it(kind, options, states):
    optimizer = kind(nn.Linear(2, 2).parameters(), lr=0.1, **options)
    steps = []
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    assert Stepper.of(optimizer).states == states
    assert not optimizer.state and not steps
