# A tiny BERT with random weights on four stages: a check of the set-up, too small to answer.
#   megatrain launch configs/squad-tiny.yml \
#     --set data.train=train-v1.1.json --set data.validation=dev-v1.1.json
workload: bert-squad

architecture:
  hidden_size: 64
  num_hidden_layers: 3
  num_attention_heads: 8

data:
  sequence_length: 128

topology:
  layers_per_stage: [0, 1, 1, 1]
  global_batch_size: 16
  micro_batch_size: 2

optimizer:
  beta2: 0.999
  eps: 1.0e-6
  bias_correction: false
  gradient_clipping: 0
  zero_stage: 1

learning_rate_scheduler:
  learning_rate: 0.001
  learning_rate_decay_style: constant

training:
  weight_decay: 0.0

trainer:
  train_iterations: 150

logger:
  log_dir: runs/squad-tiny
