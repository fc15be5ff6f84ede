"""Uneven inputs, stateful loaders, and the names that scripts import."""

import copy
import importlib
import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from isotrain import InputError, IsotrainError
from tests.accelerate.scripts import copied, network, rows, run
from tests.harness import DEVICE, assert_close

BATCHES = (1, 5, 3)


def parts():
    model, generator = network().double(), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        nn.init.normal_(parameter, generator=generator)
    model.to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def loss_of(model, process, number):
    inputs = torch.linspace(-1, 1 + process, 8, dtype=torch.float64, device=DEVICE).view(2, 4)
    return model(inputs + number).square().mean()


def uneven(accumulation, folder):
    def script(lib):
        plugin = lib.utils.GradientAccumulationPlugin(
            num_steps=accumulation, sync_with_dataloader=False
        )
        accelerator = lib.Accelerator(gradient_accumulation_plugin=plugin)
        model, optimizer, scheduler = accelerator.prepare(*parts())
        for _ in range(2):
            with accelerator.join_uneven_inputs([model], even_batches=False):
                for number in range(BATCHES[accelerator.process_index]):
                    with accelerator.accumulate(model):
                        accelerator.backward(loss_of(model, accelerator.process_index, number))
                        if accelerator.sync_gradients:
                            accelerator.clip_grad_norm_(model.parameters(), 0.5)
                        optimizer.step()
                        scheduler.step()
                        optimizer.zero_grad()
        accelerator.save_state(folder / str(accumulation))
        momenta = [state["momentum_buffer"] for state in optimizer.state.values()]
        return copied(model.state_dict()), momenta, scheduler.get_last_lr()

    return script


def with_zeros_for_missing_batches(accumulation):
    model, optimizer, scheduler = parts()
    for count, number in enumerate([*range(max(BATCHES))] * 2, 1):
        losses = [loss_of(model, index, number) for index, n in enumerate(BATCHES) if number < n]
        (sum(losses) / len(BATCHES) / accumulation).backward()
        if count % accumulation == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            for _ in BATCHES:
                scheduler.step()
    momenta = [state["momentum_buffer"] for state in optimizer.state.values()]
    return model.state_dict(), momenta, scheduler.get_last_lr()


def refusals(lib):
    loading = lib.DataLoaderConfiguration(even_batches=False)
    accelerator = lib.Accelerator(gradient_accumulation_steps=2, dataloader_config=loading)
    model, loader = accelerator.prepare(network(), DataLoader(rows(4)))
    with (
        pytest.raises(IsotrainError, match="sync_with_dataloader=False"),
        accelerator.join_uneven_inputs([model]),
    ):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["x"]).sum())
    with pytest.raises(InputError, match=r"LocalSGD.*gradient_accumulation_steps=8"):
        lib.local_sgd.LocalSGD(accelerator, model, 8)
    own = torch.arange(3, device=DEVICE) if accelerator.is_last_process else None
    assert lib.utils.copy_tensor_to_devices(own).tolist() == [0, 1, 2]
    accelerator = lib.Accelerator(fsdp_plugin=lib.FullyShardedDataParallelPlugin())
    with pytest.raises(InputError, match="shards the state"):
        accelerator.join_uneven_inputs([], even_batches=False).__enter__()


def test_processes_that_run_out_of_batches_follow_the_others(tmp_path):
    scripts = {steps: uneven(steps, tmp_path) for steps in (1, 2)}
    results = run("isotrain.accelerate", scripts | {"refusals": refusals}, len(BATCHES))
    for steps in scripts:
        assert_close(results[steps], [with_zeros_for_missing_batches(steps)] * len(BATCHES))


@pytest.mark.quick
def test_a_new_dataloader_config_applies_to_later_loaders(lib):
    accelerator = lib.Accelerator()
    accelerator.dataloader_config = lib.DataLoaderConfiguration(use_stateful_dataloader=True)
    loader = accelerator.prepare(DataLoader(range(8)))
    states = [loader.state_dict() for _ in loader]
    loader.load_state_dict(states[2])
    assert [batch.item() for batch in loader] == [3, 4, 5, 6, 7]
    assert accelerator.use_stateful_dataloader


@pytest.mark.quick
def test_copies_of_a_prepared_model_are_plain(lib):
    model = lib.Accelerator().prepare(nn.Linear(1, 1))
    for plain in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with plain.no_sync():
            assert_close(plain.state_dict(), model.state_dict(), 0)


def test_accelerates_names_are_there_or_say_what_to_use(lib):
    import accelerate

    for name in (n for n in vars(accelerate) if not n.startswith("_")):
        assert hasattr(lib, name) or name in ("checkpointing", "commands", "rich"), name
    accelerator = lib.Accelerator()
    for name in (n for n in vars(accelerate.Accelerator) if not n.startswith("_")):
        try:
            getattr(accelerator, name)
        except AttributeError as error:
            assert f"does not support Accelerator.{name}. " in str(error)
    for name in (n for n in vars(accelerate.utils) if n.endswith("_available")):
        # The first two are built in, and the third is a switch of Accelerate's.
        if DEVICE == "cpu" and not any(word in name for word in ("deepspeed", "stateful", "rich")):
            assert getattr(lib.utils, name)() == bool(getattr(accelerate.utils, name)()), name

    from isotrain.accelerate.hooks import AlignDevicesHook
    from isotrain.accelerate.utils.dataclasses import DDPCommunicationHookType

    with pytest.raises(InputError, match="Communication hooks"):
        _ = DDPCommunicationHookType.FP16
    with pytest.raises(InputError, match=r"AlignDevicesHook\. Device maps"):
        type("Own", (AlignDevicesHook,), {})()
    assert importlib.import_module("isotrain.accelerate.utils.tqdm").tqdm is lib.utils.tqdm
    assert not hasattr(lib.utils.operations, "no_such_name")
