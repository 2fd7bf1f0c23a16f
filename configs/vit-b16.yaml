# ViT-B/16 (Dosovitskiy et al., 2021), sized for an H100: 90 epochs of ImageNet. Give data.path.
model:
  kind: vit
  image_size: 224
  channels: 3
  patch_size: 16
  d_model: 768
  num_heads: 12
  d_ff: 3072
  num_layers: 12
  positions: learned
  class_token: true
  activation: gelu_erf
  dropout: 0.1
data:
  dataset: imagenet
  flip: true
  shift: 16
optimizer:
  name: muon_adamw
  learning_rate: 0.0005
  weight_decay: 0.1
  decay: cosine
train:
  steps: 450000
  batch_size: 256
  label_smoothing: 0.1
  log_every: 50
  eval_every: 5000
