"""Arguments, plugins, configs and trackers, in one process."""

import copy
import functools
import json
import math
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from isotrain import InputError, IsotrainError, IsotrainWarning, Layout, Precision
from isotrain.accelerate.plugins import DeepSpeedPlugin
from isotrain.accelerate.settings import with_plugins, with_precision
from isotrain.config import Config, Loop
from tests.harness import DEVICE, run_ranks

quick = pytest.mark.quick


def step(accelerator, model, optimizer, scale=1.0):
    with accelerator.accumulate(model):
        accelerator.backward(model(torch.ones(2, 3, device=DEVICE)).sum() * scale)
        optimizer.step()
        optimizer.zero_grad()


def prepared(accelerator):
    model = nn.Linear(3, 1)
    return accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1.0))


def test_accelerate_is_not_imported():
    code = (
        "import sys, isotrain.accelerate as a; a.Accelerator(); print('accelerate' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120) == "False\n"
    )


@quick
def test_shared_state(lib):
    assert not lib.state.is_initialized()
    accelerator = lib.Accelerator(mixed_precision="BF16")
    assert lib.state.is_initialized()
    assert (lib.state.AcceleratorState().mixed_precision, accelerator.native_amp) == ("bf16", True)
    assert (accelerator.state.deepspeed_plugin, accelerator.engine.layout.zero) == (None, 0)


@quick
def test_bf16_matches_accelerates_autocast(lib):
    accelerator = lib.Accelerator(mixed_precision="bf16")
    model, inputs = nn.Linear(3, 2, device=DEVICE), torch.randn(4, 3, device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        expected = model(inputs).float()
    torch.testing.assert_close(accelerator.prepare(model)(inputs), expected, atol=0, rtol=0)


@quick
def test_overflow_skips_the_optimizer_and_the_scheduler(lib):
    scaler = lib.GradScalerKwargs(init_scale=4)
    accelerator = lib.Accelerator(mixed_precision="fp16", kwargs_handlers=[scaler])
    assert accelerator.engine.precision == Precision("fp16", initial_scale=4)
    model, optimizer = prepared(accelerator)
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    start, seen = model.bias.item(), []
    for scale in (math.inf, 1.0):
        step(accelerator, model, optimizer, scale)
        scheduler.step()
        moved = round(start - model.bias.item(), 3)
        seen.append((accelerator.optimizer_step_was_skipped, moved, *scheduler.get_last_lr()))
    assert seen == [(True, 0, 1.0), (False, 2, 0.5)]


@quick
def test_deepspeed_file_accumulates_and_clips(lib, tmp_path, monkeypatch):
    settings = {"gradient_accumulation_steps": 2, "gradient_clipping": 0.5}
    (tmp_path / "ds.json").write_text(json.dumps(settings))
    monkeypatch.setenv("ISOTRAIN_CONFIG", str(tmp_path / "ds.json"))
    accelerator = lib.Accelerator()
    assert accelerator.distributed_type == lib.DistributedType.DEEPSPEED
    model, optimizer = prepared(accelerator)
    start, moves = nn.utils.parameters_to_vector(model.parameters()).detach(), []
    for _ in range(2):
        step(accelerator, model, optimizer)
        moves.append((nn.utils.parameters_to_vector(model.parameters()) - start).norm().item())
    assert moves == pytest.approx([0, 0.5], abs=1e-5)

    with pytest.raises(InputError, match="Make them agree"):
        lib.Accelerator(gradient_accumulation_steps=3)
    accelerator = lib.Accelerator()
    model, _ = prepared(accelerator)
    with pytest.warns(IsotrainWarning, match="never enters"):
        accelerator.backward(model(torch.ones(3, device=DEVICE)).sum())


@quick
@pytest.mark.parametrize(
    ("kind", "options", "rates"),
    [
        ("WarmupLR", {"warmup_max_lr": "auto"}, [0, 0, 0.5, math.log(3, 4), 1, 1, 1, 1]),
        (
            "WarmupDecayLR",
            {"warmup_max_lr": "auto", "warmup_type": "linear", "total_num_steps": "auto"},
            [0, 0, 0.25, 0.5, 0.75, 1, 0.5, 0],
        ),
        (
            "WarmupCosineLR",
            {"warmup_type": "linear", "total_num_steps": 6, "cos_min_ratio": 0.5},
            [0, 0, 0.25, 0.5, 0.75, 0.75, 0.5, 0.5],
        ),
    ],
)
def test_placeholders_become_deepspeeds_optimizer_and_schedule(lib, kind, options, rates):
    plugin = lib.DeepSpeedPlugin(
        {
            "optimizer": {"type": "Adam", "params": {"lr": "auto", "betas": [0.8, 0.9]}},
            "scheduler": {"type": kind, "params": {"warmup_num_steps": "auto", **options}},
        }
    )
    accelerator, model = lib.Accelerator(deepspeed_plugin=plugin), nn.Linear(3, 1)
    with pytest.raises(InputError, match="prepare a DummyOptim"):
        prepared(accelerator)
    optimizer = lib.utils.DummyOptim(model.parameters(), lr=0.1)
    scheduler = lib.utils.DummyScheduler(optimizer, total_num_steps=6, warmup_num_steps=4)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    assert isinstance(optimizer.optimizer, torch.optim.AdamW)
    assert (optimizer.defaults["weight_decay"], *optimizer.defaults["betas"]) == (0, 0.8, 0.9)
    for rate in rates:
        assert optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * rate)
        step(accelerator, model, optimizer)
        scheduler.step()


def test_automatic_schedule_counts_each_processes_batches_and_takes_the_scripts_rate():
    def rates():
        from isotrain.accelerate import Accelerator, utils

        automatic = dict.fromkeys(("warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
        config = {
            "optimizer": {"type": "SGD", "params": {"lr": 0.1}},
            "scheduler": {"type": "WarmupDecayLR", "params": automatic},
        }
        accelerator, model = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config)), nn.Linear(3, 1)
        optimizer = utils.DummyOptim(model.parameters(), lr=0.5)
        with pytest.warns(IsotrainWarning, match="ignores name"):
            scheduler = utils.DummyScheduler(optimizer, 7, warmup_num_steps=2, name="linear")
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        seen = []
        for _ in range(5):
            step(accelerator, model, optimizer)
            scheduler.step()
            seen += scheduler.get_last_lr()
        return seen

    assert run_ranks(rates, 2) == [[0, 0.5, 0.5, 0.25, 0]] * 2


@quick
def test_a_deepspeed_config_can_be_edited_until_prepare(lib):
    accelerator = lib.Accelerator(deepspeed_plugin=DeepSpeedPlugin(zero_stage=1))
    config = accelerator.state.deepspeed_plugin.deepspeed_config
    config |= {"gradient_clipping": 0.25, "gradient_accumulation_steps": 2}
    config["zero_optimization"]["stage"] = 3
    with pytest.warns(IsotrainWarning, match="Changing zero_optimization"):
        model, optimizer = prepared(accelerator)
    start, moves = model.bias.item(), []
    for _ in range(2):
        step(accelerator, model, optimizer)
        moves.append(start - model.bias.item())
    assert moves == pytest.approx([0, 0.125], abs=1e-5)


@quick
def test_a_script_that_leaves_the_step_to_deepspeed_is_told(lib):
    accelerator = lib.Accelerator(deepspeed_plugin=DeepSpeedPlugin())
    model, _ = prepared(accelerator)
    with pytest.warns(IsotrainWarning, match="not being trained"):
        for _ in range(8):
            with accelerator.accumulate(model):
                accelerator.backward(model(torch.ones(3, device=DEVICE)).sum())


@quick
def test_plugins_choose_the_layout_and_list_the_rest(lib, monkeypatch, capsys):
    monkeypatch.setenv("ISOTRAIN_LAYOUT", "recompute=full,zero=1")
    plugin = lib.DeepSpeedPlugin(zero_stage=3, gradient_accumulation_steps=4, zero3_init_flag=True)
    accelerator = lib.Accelerator(deepspeed_plugin=plugin)
    assert accelerator.engine.layout == Layout(dp=1, zero=3, recompute="full")
    assert accelerator.state.deepspeed_plugin.deepspeed_config["gradient_accumulation_steps"] == 4
    assert capsys.readouterr().err.count("zero3_init_flag") == 1

    strategy = torch.distributed.fsdp.ShardingStrategy.SHARD_GRAD_OP
    accelerator = lib.Accelerator(
        fsdp_plugin=lib.FullyShardedDataParallelPlugin(
            sharding_strategy=strategy, use_orig_params=True
        ),
        kwargs_handlers=[
            lib.DistributedDataParallelKwargs(find_unused_parameters=True, bucket_cap_mb=5),
            lib.InitProcessGroupKwargs(timeout=timedelta(seconds=1800)),
        ],
    )
    assert (accelerator.engine.layout.zero, accelerator.engine.config.timeout) == (2, 1800)
    assert "use_orig_params, bucket_cap_mb" in capsys.readouterr().err


@quick
def test_what_is_unsupported_is_named(lib, monkeypatch):
    from isotrain.accelerate import dispatch_model

    with pytest.raises(InputError, match=r"dispatch_model\. Device maps"):
        dispatch_model(None, "auto")
    with pytest.raises(InputError, match="megatron_lm_plugin"):
        lib.Accelerator(megatron_lm_plugin=object())
    with pytest.raises(InputError, match="comm_hook"):
        lib.Accelerator(kwargs_handlers=[lib.DistributedDataParallelKwargs(comm_hook="fp16")])
    with pytest.raises(InputError, match="no tracker 'comet_ml'"):
        lib.Accelerator(log_with="comet_ml")
    with pytest.raises(InputError, match="Did you mean 'cpu_ram_efficient_loading'"):
        lib.Accelerator(fsdp_plugin=lib.FullyShardedDataParallelPlugin(cpu_ram_efficient=True))
    model = nn.Linear(1, 1)
    model.hf_device_map = {"first": 0, "second": "cpu"}
    with pytest.raises(InputError, match="device map"):
        lib.Accelerator().prepare(model)
    monkeypatch.setenv("ISOTRAIN_LAYOUT", "auto")
    with pytest.raises(InputError, match="isotrain plan"):
        lib.Accelerator()


def test_trackers(lib, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    calls = []

    class Own(lib.tracking.GeneralTracker):
        name = "own"

        def store_init_configuration(self, values):
            calls.append(values)

        @lib.tracking.on_main_process
        def log(self, values, step=None, **options):
            calls.append((values, step, options))

    project = lib.utils.ProjectConfiguration(tmp_path, logging_dir=tmp_path / "logs")
    accelerator = lib.Accelerator(log_with=["tensorboard", Own()], project_config=project)
    accelerator.init_trackers("tuning", config={"lr": 0.1})
    accelerator.log({"loss": torch.tensor(0.5)}, step=3, log_kwargs={"own": {"commit": False}})
    assert [tracker.name for tracker in accelerator.trackers] == ["tensorboard", "own"]
    assert accelerator.get_tracker("tensorboard", unwrap=True) is accelerator.trackers[0].writer
    accelerator.end_training()
    assert calls == [{"lr": 0.1}, ({"loss": 0.5}, 3, {"commit": False})]
    (event,) = EventAccumulator(str(tmp_path / "logs/tuning")).Reload().Scalars("loss")
    assert (event.step, event.value) == (3, 0.5)


def test_batch_size_search_starts_over_with_less(lib, tmp_path):
    accelerator, tried = lib.Accelerator(), []

    @lib.find_executable_batch_size(starting_batch_size=20)
    def train(batch_size, fits):
        tried.append(batch_size)
        accelerator.free_memory()
        step(accelerator, *prepared(accelerator))
        torch.empty(2**60 if batch_size > fits else 1, dtype=torch.uint8)
        return batch_size

    assert (train(17), tried) == (16, [20, 18, 16])
    assert len(accelerator.engine.checkpointer.models) == 1
    with pytest.raises(IsotrainError, match="No executable batch size"):
        lib.find_executable_batch_size(lambda _: torch.empty(2**60, dtype=torch.uint8), 1)()
    with pytest.raises(TypeError, match="passes the batch size first"):
        train(16, 17)


def test_after_free_memory_a_model_trains_on_and_only_its_copy_can_be_prepared():
    def moves():
        from isotrain.accelerate import Accelerator

        def move(model, optimizer):
            start = model.bias.item()
            step(accelerator, model, optimizer)
            return start - model.bias.item()

        accelerator = Accelerator()
        model, optimizer = prepared(accelerator)
        accelerator.free_memory()
        first = move(model, optimizer)
        for again in (model, torch.optim.SGD(model.parameters())):
            with pytest.raises(InputError, match=r"after free_memory.*deepcopy"):
                accelerator.prepare(again)
        model = copy.deepcopy(model)
        return first, move(*accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0)))

    for layout in ("zero=0", "zero=3"):
        assert run_ranks(moves, 2, env={"ISOTRAIN_LAYOUT": layout}) == [pytest.approx((2, 2))] * 2


@quick
def test_what_cannot_be_honoured_says_so(lib, tmp_path, capsys):
    accelerator = lib.Accelerator(mixed_precision="bf16")
    with pytest.warns(IsotrainWarning, match="device_placement=False"):
        model = accelerator.prepare_model(nn.Linear(3, 1, device="meta"), False)
    with pytest.warns(IsotrainWarning, match="keep_fp32_wrapper") as caught:
        for _ in range(2):
            assert accelerator.unwrap_model(model, keep_fp32_wrapper=False) is model
    assert len(caught) == 1
    with pytest.warns(IsotrainWarning, match="safe_serialization"):
        accelerator.save_state(tmp_path / "state", safe_serialization=False)
    with pytest.raises(InputError, match="not a size"):
        accelerator.save_model(model, tmp_path / "model", max_shard_size="1.2.3GB")
    with pytest.raises(InputError, match="takes a function"):
        lib.notebook_launcher(None, use_port="29501")
    assert "use_port" in capsys.readouterr().err


@quick
def test_what_a_script_assigns_to_an_optimizer_takes_effect(lib):
    accelerator = lib.Accelerator()
    model, optimizer = prepared(accelerator)
    optimizer.param_groups = [optimizer.param_groups[0] | {"lr": 0.25}]
    start = model.bias.item()
    step(accelerator, model, optimizer)
    assert start - model.bias.item() == pytest.approx(0.5)


@quick
def test_a_schedulers_callable_beats_the_config_whose_options_are_checked(lib):
    def schedule(params, **options):
        config = {"scheduler": {"type": "WarmupLR", "params": params}}
        accelerator = lib.Accelerator(deepspeed_plugin=lib.DeepSpeedPlugin(config))
        optimizer = prepared(accelerator)[1]
        return accelerator.prepare(lib.utils.DummyScheduler(optimizer, **options))

    halving = functools.partial(torch.optim.lr_scheduler.ConstantLR, factor=0.5)
    with pytest.warns(IsotrainWarning, match="replaces the DeepSpeed config's scheduler"):
        assert schedule({}, lr_scheduler_callable=halving).get_last_lr() == [0.5]
    with pytest.raises(InputError, match="cos_min_ratio for WarmupLR"):
        schedule({"cos_min_ratio": 0.1})
    with pytest.raises(InputError, match="not 'cosine'"):
        schedule({"warmup_type": "cosine"})


@quick
def test_an_argument_that_another_overrules_is_named(lib, tmp_path, capsys):
    lib.Accelerator(
        project_dir=tmp_path / "one",
        project_config=lib.utils.ProjectConfiguration(tmp_path / "other"),
        dataloader_config=lib.DataLoaderConfiguration(data_seed=1),
    )
    listed = capsys.readouterr().err
    assert "project_dir" in listed and "data_seed" in listed
    plugin = lib.utils.GradientAccumulationPlugin(num_steps=2)
    with pytest.raises(InputError, match="Give one of them"):
        lib.Accelerator(gradient_accumulation_steps=4, gradient_accumulation_plugin=plugin)


def test_processes_count_alike_before_and_after_the_accelerator():
    def counts():
        from isotrain.accelerate import Accelerator, PartialState

        states = (make() for make in (PartialState, Accelerator))
        return [(state.process_index, state.num_processes) for state in states]

    assert run_ranks(counts, 2, env={"ISOTRAIN_LAYOUT": "tp=2"}) == [[(0, 1), (0, 1)]] * 2


def test_dispatched_batches_are_always_even_and_say_so():
    def rows():
        from isotrain.accelerate import Accelerator, DataLoaderConfiguration

        options = DataLoaderConfiguration(dispatch_batches=True, even_batches=False)
        with pytest.warns(IsotrainWarning, match="even_batches=False"):
            loader = Accelerator(dataloader_config=options).prepare(DataLoader(range(3), 2))
        return torch.cat(list(loader)).tolist()

    assert run_ranks(rows, 2) == [[0, 1], [2, 0]]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("given", "launched", "expected"),
    [(None, None, 1.0), (None, 0.5, 0.5), (2.0, 0.5, 2.0), (0, 0.5, None)],
)
def test_a_deepspeed_plugin_clips_unless_it_is_told_not_to(given, launched, expected):
    config = Config(loop=Loop(gradient_clipping=launched))
    config = with_plugins(config, DeepSpeedPlugin(gradient_clipping=given), None, None)
    assert config.loop.gradient_clipping == expected


@pytest.mark.quick
def test_a_bare_dtype_takes_its_loss_scale_from_the_deepspeed_file():
    config = Config(deepspeed={"fp16": {"enabled": "auto", "initial_scale_power": 5}})
    assert with_precision(config, Precision("fp16")).precision.initial_scale == 32
