# An MLP-Mixer reads scikit-learn's handwritten digits, with LAMB and a large batch.
model: {type: Mixer, image_size: 8, patch_size: 2, channels: 1, classes: 10, width: 48, depth: 2}
data: digits
held_out: 0.2
batch_size: 256

optimizer: {type: LAMB, lr: 3e-2, weight_decay: 0.05}
decay_vectors: false
schedule: {type: cosine, warmup: 0.1, delay: 0.5}

epochs: 25
evaluate_every: 30
hooks:
  - Accuracy
  - {type: SaveBest, metric: eval/accuracy}
  - {type: Save, every: 30}
