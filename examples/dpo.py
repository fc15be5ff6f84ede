"""Teach a language model to prefer right sums, with TRL's DPOTrainer.

isotrain launch -n 2 --layout zero=3 examples/dpo.py
"""

import argparse

from datasets import Dataset
from trl import DPOConfig, DPOTrainer

from isotrain.integrations.transformers import parallel

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--out", default="out")
options = parser.parse_args()

pairs = [
    {"prompt": f"{a} plus {b} is", "chosen": f" {a + b}", "rejected": f" {a + b + 1}"}
    for a in range(10)
    for b in range(10)
]
args = DPOConfig(
    options.out,
    per_device_train_batch_size=8,  # the global batch, on any number of processes
    max_steps=options.steps,
    learning_rate=1e-5,
    logging_steps=1,
    bf16=False,
    save_strategy="no",
)
trainer = parallel(DPOTrainer)(options.model, args=args, train_dataset=Dataset.from_list(pairs))
trainer.train()
trainer.save_model()
