# A Llama of 1.2 billion parameters, from scratch. Replicas fill the slots on offer.
#   megatrain launch --hostsfile hosts configs/llama-1b.yml --set data.train=PREFIX
workload: gpt

architecture:
  vocab_size: 128256
  hidden_size: 2048
  num_hidden_layers: 16
  num_attention_heads: 32
  num_key_value_heads: 8
  intermediate_size: 8192
  rope_theta: 500000
  tie_word_embeddings: true

data:
  sequence_length: 4096
  validation_fraction: 0.001
  attention_within_documents: true

topology:
  global_batch_size: 256
  micro_batch_size: 2

optimizer:
  zero_stage: 1

learning_rate_scheduler:
  learning_rate: 4.0e-4
  learning_rate_warmup_fraction: 0.04
  learning_rate_decay_style: cosine

training:
  compile: true
  weight_decay: 0.1

trainer:
  train_iterations: 25000
  eval_interval: 1000
  eval_iterations: 20
  save_dir: runs/llama-1b/checkpoints
  save_interval_minutes: 30
  keep_checkpoints: 2

logger:
  log_dir: runs/llama-1b
