# A small BERT learns to fill in masked words, on two pipeline stages, in about a minute.
# The text is Python's language reference. For your own, pass --set data.train=PATH.
workload: bert-mlm

architecture:
  vocab_size: 1200
  hidden_size: 128
  num_hidden_layers: 2
  num_attention_heads: 4
  dropout: 0.0
  # Larger first weights, short samples and much masking get it using context within the minute.
  initializer_range: 0.07

data:
  sequence_length: 16
  mask_probability: 0.25

topology:
  model_parallel_size: 1
  pipe_parallel_size: 2
  data_parallel_size: 1
  global_batch_size: 128
  micro_batch_size: 32

optimizer:
  beta2: 0.99

learning_rate_scheduler:
  learning_rate: 0.003
  learning_rate_warmup_fraction: 0.1
  learning_rate_decay_style: wsd

training:
  weight_decay: 0.01

trainer:
  train_iterations: 450

logger:
  log_dir: runs/quickstart
