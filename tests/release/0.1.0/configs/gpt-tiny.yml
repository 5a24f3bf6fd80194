# A small Llama learns to write, on two pipeline stages, in about ten minutes on two cores.
# The text is Python's language reference. For your own, pass --set data.train=PATH.
workload: gpt

architecture:
  vocab_size: 512
  hidden_size: 192
  num_hidden_layers: 4
  num_attention_heads: 6
  num_key_value_heads: 2
  tie_word_embeddings: true
  dropout: 0.1

data:
  sequence_length: 128
  validation_fraction: 0.1

topology:
  pipe_parallel_size: 2
  global_batch_size: 16
  micro_batch_size: 4

optimizer:
  beta2: 0.99

learning_rate_scheduler:
  learning_rate: 0.002
  learning_rate_warmup_fraction: 0.05
  learning_rate_decay_style: cosine

training:
  weight_decay: 0.1

trainer:
  train_iterations: 1700
  eval_interval: 250

logger:
  log_dir: runs/gpt-tiny
