# A vision transformer for 32×32 colour images, sized for a GPU: 100 epochs of CIFAR-10. Give data.path.
model:
  kind: vit
  image_size: 32
  channels: 3
  patch_size: 4
  d_model: 256
  num_heads: 4
  d_ff: 1024
  num_layers: 6
  dropout: 0.1
data:
  dataset: cifar10
  flip: true
  shift: 4
optimizer:
  name: muon_adamw
  learning_rate: 0.002
  weight_decay: 0.1
train:
  steps: 19500
  batch_size: 256
  label_smoothing: 0.1
  log_every: 50
  eval_every: 1950
