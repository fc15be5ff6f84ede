# A small BERT fills in masked bytes of Python's language reference.
model: {type: BERT, vocab_size: 258, context: 16, width: 64, depth: 2, heads: 4}
data: {type: python_docs, length: 16, objective: masked, mask_rate: 0.2}
held_out: 0.05
batch_size: 128

optimizer: {type: AdamW, lr: 4e-3, betas: [0.9, 0.98], weight_decay: 0.01}
decay_vectors: false
schedule: {type: linear, warmup: 0.1, delay: 0.5}
clip_norm: 1.0

max_steps: 600
evaluate_every: 150
report_every: 25
hooks: [Accuracy, Perplexity]
