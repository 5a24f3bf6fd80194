# Fine-tunes BERT-large on four stages.
#   megatrain launch configs/squad-large-4.yml \
#     --set data.train=train-v1.1.json --set data.validation=dev-v1.1.json
workload: bert-squad

architecture:
  pretrained: google-bert/bert-large-uncased
  hidden_size: 1024
  num_hidden_layers: 24
  num_attention_heads: 16

data:
  sequence_length: 384

topology:
  layers_per_stage: [3, 7, 7, 7]
  global_batch_size: 512
  micro_batch_size: 2
  activation_checkpointing_type: every_layer

optimizer:
  beta2: 0.999
  eps: 1.0e-6
  bias_correction: false
  gradient_clipping: 0
  zero_stage: 1

learning_rate_scheduler:
  learning_rate: 5.0e-5
  learning_rate_decay_style: linear
  learning_rate_warmup_fraction: 0.1

training:
  weight_decay: 0.01

trainer:
  train_epochs: 3
  save_dir: runs/squad-large-4/checkpoints
  save_interval_minutes: 30
  keep_checkpoints: 2

logger:
  log_dir: runs/squad-large-4
