"""One rank of one contender in `steps.py`: it trains a step whenever it is asked to.

Each contender takes a model and the global batches, and returns a function that trains on the next
batch and gives this rank's loss.
"""

import os
import resource
import sys
import tempfile
import time
from multiprocessing.connection import Client

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader
from workloads import WORKLOADS

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
CUDA = torch.cuda.device_count() >= RANKS
DEVICE = torch.device("cuda", RANK) if CUDA else torch.device("cpu")
RATE = 1e-4


def loss_of(model, batch):
    inputs = {"input_ids": batch, "labels": batch} if torch.is_tensor(batch) else batch
    return model(**inputs, use_cache=False).loss


def loader_of(batches, parts):
    """Batches of one in `parts` rows. A row that ends in -1s is padded to the longest instead."""
    rows = batches.flatten(0, 1)

    def pad(some):
        ids = torch.nn.utils.rnn.pad_sequence([row[row >= 0] for row in some], True, -1)
        inputs = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}
        # A fixed divisor, so that the mean of the ranks' losses is the global batch's.
        inputs["num_items_in_batch"] = len(some) * rows.size(1)
        return inputs | {"labels": ids.masked_fill(ids < 0, -100)}

    return DataLoader(rows, batches.size(1) // parts, collate_fn=pad if rows.min() < 0 else None)


def own_rows(batches):
    return (ids.chunk(RANKS)[RANK].to(DEVICE) for ids in batches)


def plain_loop(model, optimizer, batches, backward=torch.Tensor.backward):
    def step():
        loss = loss_of(model, next(batches))
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def join():
    dist.init_process_group("nccl" if CUDA else "gloo")
    return dist.init_device_mesh(DEVICE.type, (RANKS,))


def isotrain(model, batches, view="global"):
    from isotrain import Engine

    engine = Engine(cpu=not CUDA, view=view)
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
    model, optimizer, loader = engine.prepare(model, optimizer, loader_of(batches, 1))
    rows = iter(loader)

    def step():
        loss = engine.forward_backward(lambda ids: loss_of(model, ids), next(rows))
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def isotrain_local(model, batches):
    return isotrain(model, batches, "local")


def accelerate(model, batches):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=not CUDA)
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader_of(batches, RANKS))
    return plain_loop(model, optimizer, iter(loader), accelerator.backward)


def ddp(model, batches):
    join()
    model = torch.nn.parallel.DistributedDataParallel(
        model.to(DEVICE), gradient_as_bucket_view=True
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
    return plain_loop(model, optimizer, own_rows(batches))


def fsdp2(model, batches):
    from torch.distributed.fsdp import fully_shard

    mesh = join()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
    return plain_loop(model, optimizer, own_rows(batches))


def deepspeed(model, batches):
    os.environ.update(DS_ACCELERATOR=DEVICE.type, LOCAL_SIZE=str(RANKS))
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": batches.size(1) // RANKS,
        "zero_optimization": {"stage": 3},
        "gradient_clipping": 0,
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    rows = own_rows(batches)

    def step():
        loss = loss_of(engine, next(rows))
        engine.backward(loss)
        engine.step()
        return loss.item()

    return step


def torch_tp(model, batches):
    from torch.distributed.tensor import DTensor, Replicate, parallel

    mesh, column, row = join(), parallel.ColwiseParallel, parallel.RowwiseParallel
    plan = {
        "model.embed_tokens": row(input_layouts=Replicate()),
        "lm_head": column(output_layouts=Replicate()),
        **{f"model.layers.*.self_attn.{name}_proj": column() for name in "qkv"},
        **{f"model.layers.*.mlp.{name}_proj": column() for name in ("gate", "up")},
        "model.layers.*.self_attn.o_proj": row(),
        "model.layers.*.mlp.down_proj": row(),
    }
    parallel.parallelize_module(model.to(DEVICE), mesh, plan)
    # A compiled block's backward pass fails on an input whose all-reduce is still under way.
    model.model.embed_tokens.register_forward_hook(lambda _, __, embedded: embedded + 0)
    groups = [
        {"params": [p for p in model.parameters() if isinstance(p, DTensor) == sharded]}
        for sharded in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=RATE, fused=True)
    return plain_loop(model, optimizer, (ids.to(DEVICE) for ids in batches))


class LlamaStage(torch.nn.Module):
    """One of two stages. The head costs about as much as two and a half layers."""

    def __init__(self, model):
        super().__init__()
        self.body, self.head = model.model, model.lm_head if RANK else None
        cut = len(self.body.layers) * 2 // 3
        self.body.layers = self.body.layers[cut:] if RANK else self.body.layers[:cut]
        setattr(self.body, "embed_tokens" if RANK else "norm", torch.nn.Identity())

    def forward(self, x):
        if self.head is None:
            return self.body(input_ids=x, use_cache=False).last_hidden_state
        return self.head(self.body(inputs_embeds=x, use_cache=False).last_hidden_state)


def torch_pp(model, batches):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    def loss_fn(logits, ids):
        return F.cross_entropy(
            logits.flatten(0, 1), F.pad(ids[:, 1:], (0, 1), value=-100).flatten()
        )

    join()
    module = LlamaStage(model).to(DEVICE)
    schedule = Schedule1F1B(PipelineStage(module, RANK, RANKS, DEVICE), 4, loss_fn)
    optimizer = torch.optim.AdamW(module.parameters(), lr=RATE, fused=True)
    rows = iter(batches)

    def step():
        ids, losses = next(rows).to(DEVICE), []
        if RANK:
            schedule.step(target=ids, losses=losses, return_outputs=False)
        else:
            schedule.step(ids)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).mean().item() if losses else None

    return step


def train_with_trainer(model, batches, answer):
    """One script for both launchers. The Trainer owns the loop, so a callback awaits each turn."""
    from transformers import Trainer, TrainerCallback, TrainingArguments, default_data_collator

    class TakingTurns(TrainerCallback):
        def on_train_begin(self, *_, **__):
            answer(None)
            self.started = time.perf_counter()

        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs:
                turn = time.perf_counter() - self.started, [logs["loss"]]
                control.should_training_stop = not answer(turn)
                self.started = time.perf_counter()

    usual = {"use_cpu": not CUDA, "learning_rate": RATE, "lr_scheduler_type": "constant"}
    usual |= {"logging_steps": 1, "save_strategy": "no", "num_train_epochs": 1}
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(folder, **usual, train_sampling_strategy="sequential")
        args.per_device_train_batch_size = batches.size(1) // args.world_size
        rows = [{"input_ids": ids, "labels": ids} for ids in batches.flatten(0, 1)]
        Trainer(model, args, default_data_collator, rows, callbacks=[TakingTurns()]).train()


@torch.no_grad()
def gemm_rate():
    """The best rate of a large matrix product, in operations a second, with all ranks busy."""
    from isotrain.kernels.blas import matmul_into

    size = 8192 if CUDA else 1024
    a, b, product = torch.randn(3, size, size, device=DEVICE)
    ways = [lambda: torch.mm(a, b, out=product), lambda: matmul_into(product, a, b, add=False)]
    return 2 * size**3 / min(timed(way)[0] for way in ways * 4)


def timed(work):
    started = time.perf_counter()
    result = work()
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def peak_bytes():
    if CUDA:
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def main(contender, workload_name, steps, address):
    if CUDA:
        torch.cuda.set_device(DEVICE)
    workload = WORKLOADS[workload_name]
    torch.manual_seed(0)
    model = workload.model().train()
    operations = workload.operations(model)
    batches = torch.randint(model.config.vocab_size, (int(steps), workload.rows, workload.length))
    if workload.lora:
        lengths = torch.randint(workload.length // 4, workload.length + 1, (*batches.shape[:2], 1))
        batches.masked_fill_(torch.arange(workload.length) >= lengths, -1)
    # Block by block, as isotrain does. The first call compiles, after the peer has split the block.
    for block in model.model.layers if workload.compiled and "isotrain" not in contender else ():
        block.compile()
    step = None if contender == "trainer" else globals()[contender](model, batches)
    requests = {"limit": lambda: operations / RANKS / gemm_rate(), "peak": peak_bytes}

    def answer(turn):
        """Send the last turn's result, and wait. Returns whether another turn is asked for."""
        if turn is not None:
            driver.send(turn)
        while (request := driver.recv()) in requests:
            driver.send(requests[request]())
        return request == "steps"

    with Client(address) as driver:
        if step is None:
            train_with_trainer(model, batches, answer)
        else:
            turn = None
            while answer(turn):
                turn = timed(lambda: [step() for _ in range(workload.steps_a_turn)])
    if dist.is_initialized() and "ISOTRAIN_LAYOUT" not in os.environ:
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
