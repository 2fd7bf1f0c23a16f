# A character-level GPT on Tiny Shakespeare, sized for two CPU cores.
model:
  kind: gpt
  d_model: 96
  num_heads: 3
  d_ff: 256
  num_layers: 2
  seq_len: 64
  positions: rope
  norm: rms
  activation: relu
  bias: false
data:
  dataset: shakespeare
optimizer:
  name: muon_adamw
  learning_rate: 0.01
  decay_fraction: 0.6
train:
  steps: 500
  batch_size: 32
  eval_every: 250
