model:
  kind: vit
  activation: quick_gelu
  dropout: 0.0
  dtype: float32
  num_classes: 2
  image_size:
  - 4
  - 4
  channels: 3
  d_model: 8
  num_heads: 2
  d_ff: 8
  num_layers: 1
  num_kv_heads: null
  norm: batch
  norm_eps: null
  bias: true
  patch_size: 2
  positions: learned
  class_token: true
  final_norm: true
data:
  path: images.npz
  dataset: mnist
  validation_path: null
  validation_fraction: 0.1
  flip: false
  shift: 1
  channels_first: null
optimizer:
  name: muon_adamw
  learning_rate: 0.02
  weight_decay: 0.05
  clip_norm: 1.0
  warmup_fraction: 0.05
  decay_fraction: 1.0
  decay: linear
  beta: null
  b1: null
  b2: null
  eps: null
  momentum: 0.9
  nesterov: null
  ns_steps: null
  adamw_scale: null
train:
  steps: 100
  batch_size: 8
  seed: 0
  log_every: 50
  eval_every: 1000
  label_smoothing: 0.1
