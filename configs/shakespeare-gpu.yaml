# A character-level GPT on Tiny Shakespeare, sized for one H100.
model:
  kind: gpt
  d_model: 384
  num_heads: 6
  d_ff: 1536
  num_layers: 6
  seq_len: 256
  positions: rope
  rope_layout: half
  norm: rms
  bias: false
  dropout: 0.25
data:
  dataset: shakespeare
optimizer:
  name: muon_adamw
  learning_rate: 0.004
  weight_decay: 0.5
  b2: 0.99
train:
  steps: 1000
  batch_size: 64
  log_every: 50
  eval_every: 250
