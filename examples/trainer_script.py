"""Teach a language model to add, with transformers' Trainer. Nothing here names isotrain.

python examples/trainer_script.py
isotrain launch -n 2 --layout zero=3 --with transformers examples/trainer_script.py
"""

import argparse

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--out", default="out")
parser.add_argument("--resume", action="store_true", help="from the newest checkpoint in --out")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
rows = [tokenizer(f"{a} plus {b} is {a + b}") for a in range(16) for b in range(16)]

trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
    TrainingArguments(
        options.out,
        per_device_train_batch_size=8,
        max_steps=options.steps,
        logging_steps=5,
        save_steps=10,
        save_total_limit=1,
    ),
    DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=[row for number, row in enumerate(rows) if number % 17],
    eval_dataset=rows[::17],
    processing_class=tokenizer,
)
trainer.train(resume_from_checkpoint=options.resume)
trainer.log_metrics("eval", trainer.evaluate())
trainer.save_model()
