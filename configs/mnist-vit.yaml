# A small vision transformer on MNIST, sized for two CPU cores. The test set is the validation split.
model:
  kind: vit
  image_size: 28
  patch_size: 7
  d_model: 64
  num_heads: 4
  d_ff: 128
  num_layers: 3
  positions: learned
data:
  dataset: mnist
  shift: 1
optimizer:
  name: muon_adamw
  learning_rate: 0.004
  momentum: 0.9
  weight_decay: 0.05
train:
  steps: 3000
  batch_size: 64
  label_smoothing: 0.1
  eval_every: 1000
