# GPT-2's smallest size, from scratch. Replicas fill the slots on offer.
#   megatrain launch --hostsfile hosts configs/gpt2-124m.yml --set data.train=PREFIX
workload: gpt

architecture:
  model_type: gpt2
  vocab_size: 50257
  hidden_size: 768
  num_hidden_layers: 12
  num_attention_heads: 12

data:
  sequence_length: 1024
  validation_fraction: 0.001

topology:
  global_batch_size: 512
  micro_batch_size: 8

optimizer:
  zero_stage: 1

learning_rate_scheduler:
  learning_rate: 6.0e-4
  learning_rate_warmup_fraction: 0.04
  learning_rate_decay_style: cosine

training:
  compile: true
  weight_decay: 0.1

trainer:
  train_iterations: 20000
  eval_interval: 1000
  eval_iterations: 20
  save_dir: runs/gpt2-124m/checkpoints
  save_interval_minutes: 30
  keep_checkpoints: 2

logger:
  log_dir: runs/gpt2-124m
