"""What a checkpoint of an Accelerator restores, and who has to write it."""

import itertools
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

from isotrain import InputError
from tests.accelerate.scripts import Stream, copied, network, rows, run
from tests.harness import DEVICE, RankFailure, assert_close


def train(lib, folder, save_at=None, stateful=False, own_seeds=False, stream=False):
    """Three epochs of four steps. Without `save_at`, it resumes from the folder's checkpoint."""
    loading = lib.DataLoaderConfiguration(use_stateful_dataloader=stateful)
    accelerator = lib.Accelerator(dataloader_config=loading)
    lib.utils.set_seed(0, device_specific=own_seeds)
    model = network(nn.Dropout())
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    count = 8 * accelerator.num_processes
    loader = DataLoader(Stream(count), 2) if stream else DataLoader(rows(count), 2, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if save_at is None:
        accelerator.load_state(folder)
    epochs, skipped = divmod(accelerator.engine.step, 4)
    for _ in range(epochs, 3):
        for batch in loader if stateful else accelerator.skip_first_batches(loader, skipped):
            accelerator.backward(F.mse_loss(model(batch["x"]), batch["y"]))
            optimizer.step()
            optimizer.zero_grad()
            if accelerator.engine.step == save_at and (own_seeds or accelerator.is_main_process):
                accelerator.save_state(folder)
        skipped = 0
    return copied(model.state_dict())


@pytest.mark.parametrize("ranks", [1, 2])
def test_resume_is_the_unbroken_run(tmp_path, ranks):
    kinds = [{}, {"stateful": True}, {"own_seeds": True}, {"stateful": True, "stream": True}]

    def script(lib):
        for number, (step, options) in enumerate(itertools.product((4, 6), kinds)):
            unbroken = train(lib, tmp_path / str(number), step, **options)
            assert_close(train(lib, tmp_path / str(number), **options), unbroken, tolerance=0)

    run("isotrain.accelerate", {0: script}, ranks)


@pytest.mark.parametrize("ranks", [1, 2])
def test_resume_after_an_epoch_that_was_cut_short(tmp_path, ranks):
    def script(lib):
        accelerator = lib.Accelerator()
        loader = accelerator.prepare(DataLoader(torch.arange(40), 2, shuffle=True))
        accelerator.save_state(tmp_path / "before")
        whole = list(loader)
        accelerator.load_state(tmp_path / "before")
        for _ in loader:
            break
        accelerator.save_state(tmp_path / "cut")
        following = list(loader), torch.rand(1)
        accelerator.load_state(tmp_path / "cut")
        assert_close((list(loader), torch.rand(1)), following, tolerance=0)
        accelerator.load_state(tmp_path / "cut")
        assert_close(list(accelerator.skip_first_batches(loader, 1)), whole[1:], tolerance=0)

    run("isotrain.accelerate", {0: script}, ranks)


@pytest.mark.parametrize("layout", ["zero=1", "zero=3", "tp=2"])
def test_main_process_alone_is_refused_when_state_is_sharded(tmp_path, layout):
    def script(lib):
        from isotrain.models import build

        accelerator, model = lib.Accelerator(), build("gpt2-nano")
        loader = DataLoader(torch.randint(9, (8, 4)), 2)
        optimizer = torch.optim.Adam(model.parameters())
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for tokens in loader:
            accelerator.backward(model(input_ids=tokens, labels=tokens).loss)
            optimizer.step()
            if accelerator.is_main_process:
                accelerator.save_state(tmp_path / "state")

    with pytest.raises(RankFailure, match=f"save_state, which needs every process.*{layout}"):
        run("isotrain.accelerate", {0: script}, 2, {"ISOTRAIN_LAYOUT": layout})
    assert not (tmp_path / "state").exists()


def test_main_process_validates_and_exports_alone(tmp_path):
    def script(lib):
        accelerator = lib.Accelerator()
        model = accelerator.prepare(network(nn.BatchNorm1d(6)))
        if accelerator.is_main_process:
            with torch.no_grad():
                accelerator.unwrap_model(model).eval()(torch.ones(1, 4, device=DEVICE))
            accelerator.save_model(model, tmp_path, max_shard_size="1GB")
            accelerator.save(accelerator.get_state_dict(model), tmp_path / "weights.pt")
        accelerator.wait_for_everyone()
        return copied(model.state_dict())

    weights = run("isotrain.accelerate", {0: script}, 2)[0][1]
    assert_close(load_file(tmp_path / "model.safetensors"), weights)
    assert_close(dict(torch.load(tmp_path / "weights.pt")), weights)


def test_main_process_exports_half_weights_alone_as_under_deepspeeds_stage_2(tmp_path):
    def script(lib):
        from transformers import GPT2Config, GPT2LMHeadModel

        plugin = lib.DeepSpeedPlugin(zero_stage=2)
        accelerator = lib.Accelerator(mixed_precision="bf16", deepspeed_plugin=plugin)
        model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=9)).float()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
        tokens = torch.arange(6, device=DEVICE)[None] + accelerator.process_index
        accelerator.backward(model(tokens, labels=tokens).loss)
        optimizer.step()
        if accelerator.is_main_process:
            model.save_pretrained(tmp_path / "model")
            accelerator.save(accelerator.get_state_dict(model), tmp_path / "weights.pt")
        masters = accelerator.engine.get_state_dict(model)
        nn.init.ones_(model.lm_head.weight)
        assert accelerator.get_state_dict(model)["transformer.wte.weight"].eq(1).all()
        return masters

    masters = run("isotrain.accelerate", {0: script}, 2)[0][0]
    weights = torch.load(tmp_path / "weights.pt")
    assert weights["lm_head.weight"].dtype == torch.bfloat16
    assert_close(weights, {name: masters[name].to(w.dtype) for name, w in weights.items()}, 0)
    del weights["lm_head.weight"]
    assert_close(load_file(tmp_path / "model/model.safetensors"), weights, 0)


@pytest.mark.quick
def test_numbered_checkpoints(lib, tmp_path):
    def start():
        project = lib.utils.ProjectConfiguration(tmp_path, None, True, total_limit=2)
        accelerator = lib.Accelerator(project_config=project)
        return accelerator, accelerator.prepare(nn.Linear(1, 1))

    accelerator, model = start()
    (tmp_path / "checkpoints/notes").mkdir(parents=True)
    for number in range(11):
        nn.init.constant_(model.bias, number)
        accelerator.save_state()
    kept = sorted(path.name for path in (tmp_path / "checkpoints").iterdir())
    assert kept == ["checkpoint_10", "checkpoint_9", "notes"]

    killed = tmp_path / "checkpoints/checkpoint_11"
    killed.mkdir()
    (killed / "rank-00000-0123abcd.safetensors").write_bytes(b"cut short")
    accelerator, model = start()
    accelerator.load_state()
    assert (model.bias.item(), accelerator.save_state().name) == (10, "checkpoint_11")
    accelerator.project_configuration.iteration = 10
    with pytest.raises(InputError, match="checkpoint_10 exists"):
        accelerator.save_state()


def test_save_on_each_node_is_refused_only_on_several_hosts(tmp_path):
    def script(lib):
        project = lib.utils.ProjectConfiguration(save_on_each_node=True)
        accelerator = lib.Accelerator(project_config=project)
        model = accelerator.prepare(nn.Linear(1, 1))
        accelerator.save_state(tmp_path / "one host")
        accelerator.engine.mesh.job.local_size = 1
        with pytest.raises(InputError, match=r"save_on_each_node in save_state.*hosts share"):
            accelerator.save_state(tmp_path / "two hosts")
        with pytest.raises(InputError, match="save_on_each_node in save_model"):
            accelerator.save_model(model, tmp_path / "two hosts")

    run("isotrain.accelerate", {0: script}, 2)
    assert [path.name for path in tmp_path.iterdir()] == ["one host"]


@pytest.mark.quick
def test_a_model_that_a_hook_saves_is_left_out(lib, tmp_path):
    accelerator = lib.Accelerator()
    accelerator.prepare(nn.Linear(500, 500).requires_grad_(False), nn.Linear(1, 1))
    accelerator.register_save_state_pre_hook(lambda models, weights, folder: weights.pop(0))
    accelerator.save_state(tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 100_000
    with pytest.raises(InputError, match="1 saved, 2 prepared"):
        accelerator.load_state(tmp_path)
    accelerator.register_load_state_pre_hook(lambda models, folder: models.pop(0))
    accelerator.load_state(tmp_path)


def test_launch_with_accelerates_config_and_flags(tmp_path):
    (tmp_path / "fsdp.yaml").write_text(
        "distributed_type: FSDP\nnum_processes: 2\nmixed_precision: no\ndowncast_bf16: 'no'\n"
    )
    script = """
        from isotrain.accelerate import Accelerator
        a = Accelerator()
        a.print(a.engine.layout, a.num_processes, a.mixed_precision, a.gradient_accumulation_steps)
        a.end_training()
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    flags = ["--config_file", "fsdp.yaml", "--gradient_accumulation_steps", "4"]
    command = [sys.executable, "-m", "isotrain", "launch", *flags, "train.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=180)
    assert (result.returncode, result.stdout) == (0, "dp=2,zero=3 2 no 4\n"), result.stderr
    assert result.stderr.count("downcast_bf16") == 1
