"""Copies that drift apart are named and never saved, and `keep` spares the last finite weights."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import isotrain
from isotrain.checkpoint import replicas
from isotrain.errors import IsotrainError, IsotrainWarning
from isotrain.sharding.sharded import local_elements
from tests.harness import DEVICE, run_engine, run_ranks


def prepared(engine):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128), nn.Linear(128, 128))
    loader = DataLoader(torch.randn(48, 128), 8)
    return engine.prepare(model, torch.optim.AdamW(model.parameters(), 1e-4), loader)


def flip(tensor, bit=1 << 24):
    local_elements(tensor).detach().view(-1).view(torch.int32)[0] ^= bit


def run(engine, each_step):
    model, optimizer, loader = prepared(engine)
    for batch in loader:
        engine.backward(model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        each_step(model, optimizer)


@pytest.mark.parametrize(
    ("layout", "layer", "words"),
    [
        ("dp=3,zero=0", 2, "rank 1 differs from the other 2"),
        ("tp=2", 1, "rank 0 differs from rank 1, and there is no majority"),
        ("dp=4,replicas=2,zero=3", 0, "rank 1 differs from rank 3"),
    ],
)
def test_a_flipped_bit_is_named_and_not_saved(tmp_path, layout, layer, words):
    def case(engine):
        def each_step(model, _):
            if engine.step == 1:
                engine.save_state(tmp_path / "run", keep=1)
                if engine.process_index == 1:
                    name = "bias" if "replicas" in layout else "weight"
                    flip(getattr(model[layer], name))
            if engine.step == 2:
                for save in (engine.save_state, lambda to: engine.save_model(model, to)):
                    with pytest.raises(IsotrainError, match=rf"(?s)saved.*{layer}\.\w+: {words}"):
                        save(tmp_path / "run")

        with pytest.raises(IsotrainError, match=rf"(?s)At step 4.*model\.{layer}\.\w+: {words}"):
            run(engine, each_step)

    run_engine(case, layout, env={"ISOTRAIN_COMPARE_EVERY": 4})
    assert [path.name for path in (tmp_path / "run").glob("[!.]*")] == ["step-00000001"]


def test_the_optimizers_state_is_compared_and_buffers_only_warn(tmp_path):
    def case(engine):
        def each_step(model, optimizer):
            if engine.step == 1:
                own = torch.full((2**19,), float(engine.process_index), device=DEVICE)
                model.register_buffer("own", own)
                with pytest.warns(IsotrainWarning, match="model.own: rank 0 differs from rank 1"):
                    engine.save_state(tmp_path)
                engine.load_state(tmp_path)
                assert not own.any()
            if engine.step == 6:
                flip(optimizer.state[model[0].bias]["exp_avg"], engine.process_index)
                with pytest.raises(IsotrainError, match=r"optimizer\.state\.0\.bias\.exp_avg: "):
                    engine.save_state(tmp_path)

        run(engine, each_step)

    run_engine(case, "dp=2,zero=0")


def test_ranks_that_agree_exchange_one_number_in_every_layout():
    def case():
        for layout in (
            "zero=1",
            "tp=2",
            "tp=4,tp_mode=2d",
            "pp=2",
            "cp=2",
            "ep=2",
            "replicas=2,zero=3",
        ):
            engine = isotrain.Engine(layout)
            torch.manual_seed(0)
            model = engine.prepare(
                isotrain.models.build("moe-nano" if "ep=" in layout else "gpt2-nano")
            )
            group = engine.mesh.host_world
            group.gather_objects = None
            assert replicas.differences(model.state_dict(keep_vars=True), group) == {}

    run_ranks(case, 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.bool])
def test_changes_that_cancel_in_a_sum_change_the_checksum(dtype):
    tensor = (torch.randn(96, 128, generator=torch.Generator().manual_seed(0)) > 0).to(dtype)
    variants = [tensor, tensor.flip(0), tensor.flip(1), tensor.t().reshape(96, 128)]
    variants += [-tensor] if dtype != torch.bool else []
    for place in (0, 5000, -1):
        variants.append(changed := tensor.clone())
        changed.view(-1).view(torch.uint8)[place] ^= 1
    assert len(set(replicas.checksums(variants))) == len(variants)
    assert replicas.checksums([tensor.t().contiguous().t()]) == replicas.checksums([tensor])


def test_keep_spares_the_last_checkpoint_with_finite_weights(tmp_path):
    def case(engine):
        model, *_ = prepared(engine)
        model.register_buffer("mask", torch.full((2,), -torch.inf, device=DEVICE))
        kept = []
        for engine.step, value in enumerate([1, 2, torch.nan, torch.inf, torch.nan, 3], 1):
            with torch.no_grad():
                model[2].weight[-1, -1] = value
            engine.save_state(tmp_path, keep=1)
            kept.append(sorted(int(path.name[5:]) for path in tmp_path.glob("step-*")))
        assert kept == [[1], [2], [2, 3], [2, 4], [2, 5], [6]]

    run_engine(case, "dp=2,zero=3")
