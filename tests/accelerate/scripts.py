"""Scripts written for Accelerate. `lib` is either Accelerate itself or isotrain.accelerate."""

import functools
import importlib
import os
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

from tests.harness import run_ranks


def run(library, scripts, ranks, env=None):
    """For each script by name, every rank's result. One job runs them all."""

    def run_all():
        if ranks == 1:  # As `python train.py`, without a launcher.
            for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
                del os.environ[variable]
        lib, results = importlib.import_module(library), {}
        torch.set_default_dtype(torch.float64)
        for name, script in scripts.items():
            lib.utils.set_seed(0)
            results[name] = script(lib)
            lib.state.AcceleratorState._reset_state()
            lib.state.GradientState._reset_state()
        return results

    env = {"ACCELERATE_USE_CPU": "true", **(env or {})}
    by_rank = run_ranks(run_all, ranks, env=env)
    return {name: [results[name] for results in by_rank] for name in scripts}


def rows(count):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    return [{"id": torch.tensor(n), "x": x, "y": x.sum().sin()} for n, x in enumerate(inputs)]


class Stream(IterableDataset):
    def __init__(self, count):
        self.rows = rows(count)

    def __iter__(self):
        return iter(self.rows)


class SizedStream(Stream):
    def __len__(self):
        return len(self.rows)


class Columns:
    """Indexed by a whole batch at a time."""

    def __init__(self, count):
        self.columns = torch.utils.data.default_collate(rows(count))

    def __len__(self):
        return len(self.columns["id"])

    def __getitem__(self, places):
        return {key: column[places] for key, column in self.columns.items()}


def network(*middle):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 1), nn.Flatten(0))


def copied(state):
    return {name: value.clone() for name, value in state.items()}


def train(lib, loader, model=network, accumulation=1, one_cycle=False, **loading):
    accelerator = lib.Accelerator(
        cpu=True,
        gradient_accumulation_steps=accumulation,
        dataloader_config=lib.DataLoaderConfiguration(**loading),
    )
    model = model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    if one_cycle:
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=11)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader(), scheduler)
    record = {"ids": [], "rates": [], "syncs": [], "norms": [], "metrics": []}
    for _ in range(2):
        model.train()
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(F.mse_loss(model(batch["x"]), batch["y"]))
                if accelerator.sync_gradients:
                    record["norms"].append(accelerator.clip_grad_norm_(model.parameters(), 0.8))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            record["ids"].append(batch["id"])
            record["rates"].append((scheduler.get_last_lr()[0], optimizer.param_groups[0]["lr"]))
            record["syncs"].append(accelerator.sync_gradients)
        model.eval()
        for batch in loader:
            with torch.no_grad():
                outputs = model(batch["x"])
            record["metrics"].append(accelerator.gather_for_metrics((batch["id"], outputs)))
            record["metrics"].append(accelerator.gather_for_metrics(batch["id"].tolist()))
    return record | {"weights": copied(accelerator.get_state_dict(model))}


def training(dataset, count, batch_size, options=None, **settings):
    def loader():
        return DataLoader(dataset(count), batch_size, **(options or {}))

    return functools.partial(train, loader=loader, **settings)


def batched_by_sampler():
    data = Columns(14)
    return DataLoader(data, None, sampler=BatchSampler(RandomSampler(data), 3, drop_last=False))


def two_models(lib):
    accelerator = lib.Accelerator(cpu=True, gradient_accumulation_steps=2)
    maker, critic = nn.Linear(4, 4), network()
    optimizers = [torch.optim.SGD(maker.parameters(), 0.1), torch.optim.Adam(critic.parameters())]
    maker, critic, *optimizers = accelerator.prepare(maker, critic, *optimizers)
    # Made on the prepared optimizer, as some scripts do.
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.StepLR(optimizers[0], 3, 0.5))
    loader = accelerator.prepare(DataLoader(rows(19), 2, shuffle=True))
    for batch in loader:
        with accelerator.accumulate(maker, critic):
            accelerator.backward(F.mse_loss(critic(maker(batch["x"])), batch["y"]))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            scheduler.step()
    weights = [copied(accelerator.get_state_dict(model)) for model in (maker, critic)]
    return weights, scheduler.get_last_lr(), len(loader), loader.total_batch_size


def by_hand(lib):
    """Accumulates with no_sync, from weights that differ by process until they are prepared."""
    accelerator = lib.Accelerator(cpu=True, step_scheduler_with_optimizer=False)
    lib.utils.set_seed(1, device_specific=True)
    model = network(nn.Dropout(0.5))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    loader = DataLoader(rows(16), 2, shuffle=True)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    for number, batch in enumerate(accelerator.skip_first_batches(loader, 1)):
        with accelerator.autocast() if number % 2 else accelerator.no_sync(model):
            accelerator.backward(F.mse_loss(model(batch["x"]), batch["y"]))
        if number % 2:
            accelerator.clip_grad_value_(model.parameters(), 0.3)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return copied(accelerator.get_state_dict(model)), scheduler.get_last_lr()


def collectives(lib):
    accelerator = lib.Accelerator(cpu=True)
    index = accelerator.process_index
    ragged = torch.arange(2 + index * 2).view(2, -1)
    if index == 1:
        accelerator.set_trigger()
    with (
        accelerator.split_between_processes([1, 2, 3]) as plain,
        lib.PartialState().split_between_processes({"a": (1, 2, 3)}, apply_padding=True) as padded,
        accelerator.main_process_first(),
    ):
        parts = plain, padded
    return [
        parts,
        accelerator.gather({"one": torch.tensor(index), "flags": [torch.tensor([index == 0])]}),
        accelerator.gather(accelerator.pad_across_processes(ragged, dim=1, pad_index=-1)),
        accelerator.pad_across_processes(ragged, dim=-1, pad_first=True),
        [accelerator.reduce(torch.tensor([1.0 + index]), how) for how in ("sum", "mean", "max")],
        lib.utils.gather_object([{"index": index}] * (index + 1)),
        lib.utils.broadcast(torch.tensor([index]), from_process=accelerator.num_processes - 1),
        lib.utils.broadcast_object_list([index]),
        [accelerator.check_trigger(), accelerator.check_trigger()],
        [accelerator.is_main_process, accelerator.is_local_main_process, accelerator.native_amp],
        [accelerator.distributed_type == kind for kind in ("NO", "MULTI_CPU")],
        accelerator.mixed_precision == "no",
    ]


def second_accelerator(lib):
    """As a helper function makes one, to learn the device or to gather."""
    accelerator = lib.Accelerator(cpu=True, mixed_precision="bf16")
    loader = accelerator.prepare(DataLoader(torch.arange(5), 2))
    helper = lib.Accelerator(cpu=True)
    gathered = [helper.gather_for_metrics(batch) for batch in loader]
    return gathered, [each.mixed_precision == "bf16" for each in (accelerator, helper)]


def hooks(lib, folder):
    """Saves from the main process alone, and its hooks keep one model in a file of their own."""
    folder = Path(folder) / lib.__name__
    accelerator, calls = lib.Accelerator(cpu=True), []

    def save_hook(models, weights, output_dir):
        calls.append((len(models), len(weights)))
        torch.save(weights.pop(), Path(output_dir) / "own.pt")

    def load_hook(models, input_dir):
        calls.append(len(models))
        own = torch.load(Path(input_dir) / "own.pt")
        own = {name.removeprefix("module."): value for name, value in own.items()}
        accelerator.unwrap_model(models.pop()).load_state_dict(own)

    accelerator.register_save_state_pre_hook(save_hook)
    accelerator.register_load_state_pre_hook(load_hook)
    accelerator.register_load_state_pre_hook(None).remove()
    first, second = nn.Linear(4, 4), network()
    optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()], 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    first, second, optimizer, loader, scheduler = accelerator.prepare(
        first, second, optimizer, DataLoader(rows(16), 2), scheduler
    )

    def steps(batches):
        for number, batch in enumerate(batches):
            accelerator.backward(F.mse_loss(second(first(batch["x"])), batch["y"]))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if batches is loader and number == 1 and accelerator.is_main_process:
                accelerator.save_state(folder)
        return [copied(accelerator.get_state_dict(model)) for model in (first, second)]

    unbroken = steps(loader)
    accelerator.wait_for_everyone()
    accelerator.load_state(folder)
    return unbroken, steps(accelerator.skip_first_batches(loader, 2)), calls


def language_model(lib, folder, resume_from=None):
    """The usual fine-tuning script, with nothing that depends on the layout."""
    from transformers import LlamaConfig, LlamaForCausalLM

    accelerator = lib.Accelerator(cpu=True, gradient_accumulation_steps=2)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes))
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LinearLR(
        optimizer, 1, 0.1, total_iters=4 * accelerator.num_processes
    )
    loader = DataLoader(torch.randint(32, (15, 6)), 2, shuffle=True)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    if resume_from:
        accelerator.load_state(resume_from)
    start = accelerator.get_state_dict(model)
    record = {"batches": [], "rates": [], "losses": []}
    record["start"] = copied(start) if accelerator.is_main_process else {}
    for epoch in range(bool(resume_from), 2):
        for tokens in loader:
            with accelerator.accumulate(model):
                loss = model(input_ids=tokens, labels=tokens).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            record["batches"].append(tokens)
            record["rates"].append(scheduler.get_last_lr())
            record["losses"].append(accelerator.gather_for_metrics(loss.detach().repeat(2)))
        everyone = accelerator.distributed_type == lib.DistributedType.DEEPSPEED
        if epoch == 0 and (everyone or accelerator.is_main_process):
            accelerator.save_state(Path(folder) / "state")
    with torch.no_grad():
        record["logits"] = accelerator.gather(model(input_ids=tokens).logits)
    accelerator.save_model(model, Path(folder) / "model")
    accelerator.unwrap_model(model).save_pretrained(
        Path(folder) / "pretrained", is_main_process=accelerator.is_main_process
    )
    state = accelerator.get_state_dict(model)
    accelerator.wait_for_everyone()
    return record | {"weights": copied(state) if accelerator.is_main_process else {}}


def like_ddp(lib):
    """An input's gradient, the model's own `no_sync`, and a loader made without `prepare`."""
    accelerator = lib.Accelerator(cpu=True)
    model, x = accelerator.prepare(network()), rows(2)[accelerator.process_index]["x"][None]
    x = x.to(accelerator.device).requires_grad_()
    with model.no_sync() if accelerator.num_processes > 1 else accelerator.no_sync(model):
        accelerator.backward(model(x).sum())
    if accelerator.is_main_process:
        accelerator.backward(model(2 * x).sum())
    else:
        accelerator.backward(model(3 * x).mean())
    accelerator.unscale_gradients()
    record = {"input": x.grad, "weights": [p.grad.clone() for p in model.parameters()]}

    prepare = lib.data_loader.prepare_data_loader
    settings = {"use_seedable_sampler": True, "data_seed": 5, "even_batches": False}
    record["dealt"] = [
        [batch for _ in range(2) for batch in loader]
        for processes, index in ((1, 0), (3, 2), (None, None))
        for loader in [prepare(DataLoader(range(9), 2, True), None, processes, index, **settings)]
    ]
    shown, record["shown"] = lib.state.GradientState(), []
    accelerator.gradient_accumulation_steps = 2
    for _ in accelerator.prepare(DataLoader(range(5))):
        with accelerator.accumulate(model):
            record["shown"].append([shown.sync_gradients, shown.end_of_dataloader, shown.num_steps])
    decorated = accelerator.on_process(process_index=1)(lambda: 1)
    return record | {"ran": decorated() or 0}
