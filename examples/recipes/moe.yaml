# The GPT recipe with four experts in each block. Try it with --layout dp=2,ep=2.
model:
  type: MoEGPT
  vocab_size: 258
  context: 64
  width: 64
  depth: 2
  heads: 4
  experts: 4
  top_k: 2
  capacity_factor: 1.5
data: {type: python_docs, length: 64}
held_out: 0.05
batch_size: 32

optimizer: {type: AdamW, lr: 6e-3, betas: [0.9, 0.95], weight_decay: 0.1}
decay_vectors: false
schedule: {type: cosine, warmup: 0.1}
clip_norm: 1.0

max_steps: 400
evaluate_every: 100
report_every: 20
hooks:
  - Perplexity
  - {type: Save, every: 100}
