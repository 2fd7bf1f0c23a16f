# A character-level GPT on Tiny Shakespeare, sized for one H100. The text is small, so the model is regularised hard.
model:
  kind: gpt
  d_model: 384
  num_heads: 6
  d_ff: 1536
  num_layers: 4
  seq_len: 512
  positions: rope
  rope_layout: half
  norm: rms
  bias: false
  dropout: 0.2
data:
  dataset: shakespeare
optimizer:
  name: muon_adamw
  learning_rate: 0.006
  weight_decay: 1.0
  decay_fraction: 0.9
  b2: 0.99
train:
  steps: 1200
  batch_size: 16
  log_every: 50
  eval_every: 1200
