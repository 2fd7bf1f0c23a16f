# A first result without a network: a character-level GPT learns from the source of Python's standard library.
model:
  kind: gpt
  d_model: 64
  num_heads: 4
  d_ff: 192
  num_layers: 2
  seq_len: 64
  positions: rope
  rope_layout: half
  norm: rms
  activation: swiglu
  bias: false
data:
  dataset: python-source
  validation_fraction: 0.02
optimizer:
  name: muon_adamw
  learning_rate: 0.01
  momentum: 0.9
  adamw_scale: 3
  decay_fraction: 0.6
train:
  steps: 1600
  batch_size: 16
  eval_every: 800
