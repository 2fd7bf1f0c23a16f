# GPT-2's smallest model (Radford et al., 2019), sized for one H100: 2.6 billion tokens. Give data.path.
model:
  kind: gpt
  vocab_size: 50257
  d_model: 768
  num_heads: 12
  d_ff: 3072
  num_layers: 12
  seq_len: 1024
  activation: gelu_tanh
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
