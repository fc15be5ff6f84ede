"""Fine-tune a chat model with LoRA, on the replies only, and generate before and after.

isotrain launch -n 2 examples/chat_lora.py
"""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from isotrain import Engine

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

CITIES = "Paris Lima Oslo Cairo Tokyo Delhi Rome Quito Seoul Dublin Accra Hanoi Bern Doha Riga Baku"
chats = [(f"Book a trip to {city}.", f'book(city="{city}")') for city in CITIES.split()]
questions = ["Book a trip to Madrid.", "Book a trip to Buenos Aires."]

engine = Engine(view="global")
torch.manual_seed(0)
with engine.main_process_first():  # One rank downloads, and the others find its files.
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
model = get_peft_model(model, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"))


def prompt(question):
    chat = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)


def encode(texts, side):
    options = {"padding": True, "padding_side": side, "add_special_tokens": False}
    return dict(tokenizer(texts, return_tensors="pt", **options))


def collate(pairs):
    batch = encode([prompt(q) + reply + tokenizer.eos_token for q, reply in pairs], "right")
    starts = encode([prompt(q) for q, _ in pairs], "right")["attention_mask"].sum(1, keepdim=True)
    is_reply = (torch.arange(batch["input_ids"].shape[1]) >= starts) & batch["attention_mask"]
    return batch | {"labels": batch["input_ids"].masked_fill(is_reply == 0, -100)}


def show_replies():
    """Every rank calls `generate`, works on its share of the prompts, and gets all replies."""
    model.eval()
    batch = encode([prompt(question) for question in questions], "left")
    batch = {name: value.to(engine.device) for name, value in batch.items()}
    tokens = model.generate(**batch, max_new_tokens=12, do_sample=False)
    replies = tokens[:, batch["input_ids"].shape[1] :].tolist()
    for question, reply in zip(questions, replies, strict=True):
        engine.print(f"{question} -> {tokenizer.decode(reply, skip_special_tokens=True)}")
    model.train()


optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)
loader = DataLoader(chats, batch_size=4, shuffle=True, collate_fn=collate)
model, optimizer, loader = engine.prepare(model, optimizer, loader)

show_replies()
for epoch in range(args.epochs):
    for batch in loader:
        loss = model(**batch, use_cache=False).loss  # the mean over all ranks' reply tokens
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    engine.print(f"epoch {epoch}  loss {loss.item():.4f}")
show_replies()
engine.save_model(model, "out")  # the adapter, which PeftModel.from_pretrained opens
