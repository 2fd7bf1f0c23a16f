# ViT-B/16 with a new head for your own classes. Give data.path, and model.pretrained for another model.
model:
  pretrained: google/vit-base-patch16-224
optimizer:
  name: adamw
  learning_rate: 0.0001
  weight_decay: 0.01
  warmup_fraction: 0.1
train:
  steps: 200
  batch_size: 16
  eval_every: 100
