# A small BERT learns to fill in masked words, on two pipeline stages, in about a minute.
# The text is Python's language reference. For your own, pass --set data.train=PATH.
workload: bert-mlm

architecture:
  vocab_size: 2000
  hidden_size: 128
  num_hidden_layers: 2
  num_attention_heads: 4
  dropout: 0.0

data:
  sequence_length: 32

topology:
  model_parallel_size: 1
  pipe_parallel_size: 2
  data_parallel_size: 1
  global_batch_size: 64
  micro_batch_size: 16

learning_rate_scheduler:
  learning_rate: 0.002
  learning_rate_warmup_steps: 30
  learning_rate_decay_style: linear

training:
  weight_decay: 0.01

trainer:
  train_iterations: 500

logger:
  log_dir: runs/quickstart
