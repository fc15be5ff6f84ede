"""Fine-tune a causal language model on a text file.

python finetune_lm.py                          # one process
isotrain launch -n 2 finetune_lm.py            # two, with the same numbers
isotrain launch -n 2 --layout pp=2 finetune_lm.py --text notes.txt
"""

import argparse
import codecs
import math
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from isotrain import Engine

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Hub name or a folder")
parser.add_argument("--text", type=Path, help="a text file (default: Python's own help topics)")
parser.add_argument("--out", default="out", help="where to save the model")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--batch", type=int, default=4, help="rows a step, over all processes")
parser.add_argument("--seq", type=int, default=128, help="tokens a row")
parser.add_argument("--held-out", type=int, default=16, help="the most rows to evaluate on")
parser.add_argument("--lr", type=float, default=1e-4)
args = parser.parse_args()
if min(args.steps, args.batch, args.seq - 1, args.held_out) < 1:
    parser.error("--steps, --batch and --held-out must be at least 1, and --seq at least 2")


def read_text():
    if args.text is None:
        return "\n\n".join(dict.fromkeys(topics.values()))
    try:
        wide = args.text.read_bytes()[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        return args.text.read_text("utf-16" if wide else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 or UTF-16 text: {error}")


text = read_text()
engine = Engine(view="global")
disable_progress_bar()
torch.manual_seed(0)
with engine.main_process_first():
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
if len(tokens) < 2 * args.seq:
    parser.error(f"the text has {len(tokens)} tokens, but needs {2 * args.seq}; lower --seq")
rows = tokens[: len(tokens) // args.seq * args.seq].view(-1, args.seq)
rows = rows[torch.randperm(len(rows))]
held_out = min(args.held_out, max(len(rows) // 10, 1))

optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=args.steps)
train = DataLoader(rows[held_out:], args.batch, shuffle=True)
test = DataLoader(rows[:held_out], args.batch)
model, optimizer, scheduler, train, test = engine.prepare(model, optimizer, scheduler, train, test)


def loss_of(ids):
    return model(input_ids=ids, labels=ids, use_cache=False).loss


@torch.no_grad()
def held_out_loss():
    model.eval()
    total = sum(loss_of(ids).item() * len(ids) for ids in test)
    model.train()
    return total / held_out


engine.print(f"Fine-tuning {args.model} in the layout {engine.layout}")
before = held_out_loss()
engine.print(f"held-out loss before: {before:.4f}")

started, seen = time.perf_counter(), 0
while engine.step < args.steps:
    for ids in train:
        loss = engine.forward_backward(loss_of, ids)
        engine.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        seen += ids.numel()
        speed = seen / (time.perf_counter() - started)
        progress = f"step {engine.step:3}/{args.steps}"
        engine.print(f"{progress}  loss {loss.item():.4f}  {speed:.0f} tokens/s", flush=True)
        if engine.step == args.steps:
            break

after = held_out_loss()
engine.print(f"held-out loss after: {after:.4f}")
engine.print(f"perplexity {math.exp(before):.2f} -> {math.exp(after):.2f}")
engine.save_model(model, args.out)
if engine.is_main_process:
    tokenizer.save_pretrained(args.out)
engine.print(f"Saved to {args.out}, which from_pretrained opens.")
