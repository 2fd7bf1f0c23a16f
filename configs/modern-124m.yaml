# gpt2-124m with RoPE, RMSNorm, QK-norm, squared ReLU and no biases. Give data.path: documents are packed.
model:
  kind: gpt
  vocab_size: 50257
  d_model: 768
  num_heads: 12
  d_ff: 3072
  num_layers: 12
  seq_len: 1024
  positions: rope
  rope_layout: half
  norm: rms
  qk_norm: true
  activation: relu_squared
  bias: false
  tied_head: true
data:
  tokenizer: openai-community/gpt2
  validation_fraction: 0.005
optimizer:
  name: muon_adamw
  learning_rate: 0.001
  weight_decay: 0.1
  b2: 0.95
  warmup_fraction: 0.01
  decay_fraction: 0.6
train:
  steps: 80000
  batch_size: 32
  log_every: 50
  eval_every: 4000
