# Teaches SmolLM2-135M-Instruct, with LoRA, to answer an order at a cafe with a ticket in JSON.
# For your own chats:  --set "data={type: chat, files: chats.jsonl}" --set hooks.0.prompts=[Hello]
model:
  type: pretrained
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 16, lora_alpha: 32}
data: {type: "orders.py:orders", tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct, length: 224}
held_out: 0.02
batch_size: 2

optimizer: {type: AdamW, lr: 1e-3, weight_decay: 0.0}
schedule: {type: linear, warmup: 0.1}
clip_norm: 1.0

max_steps: 16
report_every: 4
hooks:
  # The training data has none of these names.
  - type: Replies
    max_tokens: 32
    prompts:
      - Three big lattes for Priya, please.
      - Hi, I'm Victor. Could I get one little tea?
      - Wendy would like two regular mochas.
  - Accuracy
