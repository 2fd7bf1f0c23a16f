# A character-level GPT on Tiny Shakespeare, sized for two CPU cores.
model:
  kind: gpt
  d_model: 64
  num_heads: 4
  d_ff: 128
  num_layers: 2
  seq_len: 32
  positions: rope
  rope_layout: half
  norm: rms
  activation: swiglu
  bias: false
data:
  dataset: shakespeare
optimizer:
  name: muon_adamw
  learning_rate: 0.01
  momentum: 0.9
  adamw_scale: 3
  decay_fraction: 0.6
train:
  steps: 600
  batch_size: 32
  eval_every: 300
