# GPT-2 on your own text. Give data.path, and model.pretrained for another model.
model:
  pretrained: openai-community/gpt2
  seq_len: 256
optimizer:
  name: adamw
  learning_rate: 0.0001
  weight_decay: 0.01
train:
  steps: 300
  batch_size: 4
  eval_every: 100
