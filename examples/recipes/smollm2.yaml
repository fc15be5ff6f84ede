# Fine-tunes SmolLM2-135M on Python's language reference. For your own text:
#   --set data.type=text --set data.files=notes.txt
model: {type: pretrained, name: HuggingFaceTB/SmolLM2-135M}
data: {type: python_docs, tokenizer: HuggingFaceTB/SmolLM2-135M, length: 64}
held_out: 0.01
batch_size: 4

optimizer: {type: AdamW, lr: 1e-4, weight_decay: 0.0}
schedule: {type: linear, warmup: 0.1}
clip_norm: 1.0

max_steps: 20
evaluate_every: 10
report_every: 2
hooks:
  - Perplexity
  - {type: Save, keep: 1}
