# Two hidden layers on MNIST. The test set is the validation split.
model:
  kind: mlp
  image_size: 28
  hidden_sizes: [256, 256]
data:
  dataset: mnist
  shift: 1
optimizer:
  name: adamw
  learning_rate: 0.003
train:
  steps: 2000
  batch_size: 128
  label_smoothing: 0.1
  log_every: 50
  eval_every: 1000
