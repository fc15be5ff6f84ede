import functools

import pytest

from isotrain import models
from isotrain.planner.hardware import PRESETS
from isotrain.planner.search import fewest_that_fit, rank_layouts
from isotrain.planner.space import Space
from isotrain.planner.timing import group_size
from tests.planner.workloads import costs, nano, predict, text


@pytest.fixture(scope="module")
def large():
    build = functools.partial(models.build, "gpt2-large", depth=4, context=1024)
    return costs(build, text(4, 1024), "bf16", on_gpu=True)


def test_the_search_finds_what_trying_every_layout_does(large):
    space = Space(large.workload, 2)
    everything = [large.predict(space.layout(row)) for row in range(len(space))]
    sizes = sorted(prediction.peak_bytes for prediction in everything)
    for limit in (sizes[-1], sizes[len(sizes) // 2], sizes[len(sizes) // 8]):
        ranking = rank_layouts(large, 2, limit)
        best = min(p.seconds for p in everything if p.peak_bytes <= limit)
        assert ranking.predictions[0].seconds == pytest.approx(best, rel=0.03)
        assert all(p.peak_bytes <= limit for p in ranking.predictions)
        seconds = [round(p.seconds, 7) for p in ranking.predictions]
        assert seconds == sorted(seconds)


@pytest.mark.parametrize(("processes", "rows", "tokens"), [(8, 64, 512), (16, 32, 1024)])
def test_slow_pipelines_do_not_hide_data_parallelism(processes, rows, tokens):
    model = costs(lambda: models.build("gpt2-small"), text(rows, tokens), "bf16", on_gpu=True)
    for top in (1, 10):
        best = rank_layouts(model, processes, model.hardware.memory, top).predictions[0]
        assert best.seconds <= predict(model, f"dp={processes},zero=1").seconds


def test_when_nothing_fits_it_finds_a_job_that_does(large):
    ranking = rank_layouts(large, 1, 600 << 20)
    larger = fewest_that_fit(large, ranking)
    assert not ranking.fits and larger.fits
    assert not rank_layouts(large, larger.processes // 2, 600 << 20).fits


def values_of(space):
    layouts = [space.layout(row) for row in range(len(space))]
    return {key: {getattr(layout, key) for layout in layouts} for key in vars(layouts[0])}


@pytest.mark.quick
def test_the_space_has_every_key_and_only_valid_values():
    workload = costs(functools.partial(models.build, "moe-nano"), text(8, 8), on_gpu=True).workload
    values = values_of(Space(workload, 8))
    assert all(len(found) > 1 for key, found in values.items() if key != "auto")
    assert values["tp_mode"] == {"1d", "2d", "2.5d", "3d"}
    assert max(values["pp"]) == max(values["ep"]) == max(values["cp"]) == 4

    plain = values_of(Space(workload, 8, plain_loop=True))
    assert plain["micro"] == plain["pp"] == {1}


@pytest.mark.quick
def test_no_micro_batches_for_a_model_that_needs_the_whole_batch():
    build = functools.partial(models.build, "moe-nano", capacity_factor=1.0)
    assert values_of(Space(costs(build, text(8, 8)).workload, 2))["micro"] == {1}
    assert values_of(Space(costs(nano, text(8, 8)).workload, 2))["micro"] == {1, 2, 4, 8}


@pytest.mark.quick
def test_a_group_is_timed_on_the_link_that_it_crosses():
    h100, sizes = PRESETS["h100"], {"pp": 2, "shard": 4, "tp0": 4}
    found = [group_size(sizes, (axis,), h100.ranks_per_host) for axis in sizes]
    assert found == [(2, 1), (4, 2), (4, 4)]
    across, mixed, inside = (h100.link_seconds("all_gather", 1e9, *group) for group in found)
    assert across == pytest.approx(1e9 / 40e9, rel=0.01)
    assert mixed == pytest.approx(across / 2, rel=0.01)
    assert inside == pytest.approx(1e9 / 360e9, rel=0.01)
