# A Llama of 8 billion parameters, from scratch, on 4 devices a replica.
#   megatrain launch --hostsfile hosts configs/llama-8b.yml --set data.train=PREFIX
workload: gpt

architecture:
  vocab_size: 128256
  hidden_size: 4096
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  intermediate_size: 14336
  rope_theta: 500000

data:
  sequence_length: 8192
  validation_fraction: 0.001
  attention_within_documents: true

topology:
  model_parallel_size: 2
  pipe_parallel_size: 2
  sequence_parallel: true
  global_batch_size: 512
  micro_batch_size: 1

optimizer:
  zero_stage: 1

learning_rate_scheduler:
  learning_rate: 3.0e-4
  learning_rate_warmup_fraction: 0.02
  learning_rate_decay_style: cosine

training:
  compile: true
  weight_decay: 0.1

trainer:
  train_iterations: 40000
  eval_interval: 1000
  eval_iterations: 20
  save_dir: runs/llama-8b/checkpoints
  save_interval_minutes: 30
  keep_checkpoints: 2

logger:
  log_dir: runs/llama-8b
