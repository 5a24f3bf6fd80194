# Fine-tunes BERT-base on four stages, the first of which holds only the embeddings.
#   megatrain launch configs/squad-base.yml \
#     --set data.train=train-v1.1.json --set data.validation=dev-v1.1.json
workload: bert-squad

architecture:
  pretrained: google-bert/bert-base-uncased
  hidden_size: 768
  num_hidden_layers: 12
  num_attention_heads: 12

data:
  sequence_length: 384

topology:
  layers_per_stage: [0, 4, 4, 4]
  global_batch_size: 32
  micro_batch_size: 2

optimizer:
  beta2: 0.999
  eps: 1.0e-6
  bias_correction: false
  gradient_clipping: 0
  zero_stage: 1

learning_rate_scheduler:
  learning_rate: 6.0e-5
  learning_rate_decay_style: linear
  learning_rate_warmup_fraction: 0.25

training:
  weight_decay: 0.01

trainer:
  train_epochs: 3
  save_dir: runs/squad-base/checkpoints
  save_interval_minutes: 30
  keep_checkpoints: 2

logger:
  log_dir: runs/squad-base
