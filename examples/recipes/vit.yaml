# A small vision transformer reads scikit-learn's handwritten digits.
model:
  type: ViT
  image_size: 8
  patch_size: 4
  channels: 1
  classes: 10
  width: 64
  depth: 2
  heads: 4
  dropout: 0.1
data: digits
held_out: 0.2
batch_size: 64

loss: {type: CrossEntropyLoss, label_smoothing: 0.1}
optimizer: {type: AdamW, lr: 3e-3, weight_decay: 0.05}
decay_vectors: false
schedule: {type: cosine, warmup: 0.1}

epochs: 30
evaluate_every: 138
report_every: 23
hooks:
  - Accuracy
  - {type: Save, every: 138}
