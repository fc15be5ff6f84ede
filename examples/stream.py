"""Train on a stream of shards, of which each rank reads its own, and resume inside it.

On each of two hosts, with a folder or a bucket that both can reach:

isotrain launch --hosts 2 --rendezvous node1 -n 8 examples/stream.py s3://bucket/run
"""

import sys

import torch
from datasets import IterableDataset
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader

from isotrain import Engine, models

root = sys.argv[1] if len(sys.argv) > 1 else "run"


def read(shards):
    """Stands in for `load_dataset(..., streaming=True)`. The shards differ in length."""
    for shard in shards:
        for row in range(10 + shard):
            yield {"ids": [(shard + row + n) % 67 for n in range(16)]}


engine = Engine(view="global")
stream = IterableDataset.from_generator(read, gen_kwargs={"shards": list(range(16))})
# Without this line the first rank reads everything, and the order is that of one process.
stream = split_dataset_by_node(stream, engine.process_index, engine.num_processes)
loader = DataLoader(stream.with_format("torch"), batch_size=16)  # the global batch

torch.manual_seed(0)
model = models.build("gpt2-nano")
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
model, optimizer, loader = engine.prepare(model, optimizer, loader)
engine.load_state(root, missing_ok=True)  # The stream seeks to where it was.

rows = 0
for batch in loader:
    loss = model(batch["ids"], labels=batch["ids"]).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    rows += len(batch["ids"])
    if engine.step % 5 == 0:
        engine.save_state(root, keep=2)
        engine.print(f"step {engine.step:2}  loss {loss.item():.4f}")
engine.print(f"The stream has ended at step {engine.step}, after {rows} rows in this run.")
