# A script that embeds the engine: an MLP classifies handwritten digits.
# Launch it from the repository's root. For MNIST, pass --set data.train=FOLDER.
runner:
  script: examples/mlp_example/train.py

architecture:
  n_hidden_layers: 3
  hidden_dim: 128

topology:
  model_parallel_size: 1
  pipe_parallel_size: 1
  data_parallel_size: 1
  global_batch_size: 256
  micro_batch_size: 64

optimizer:
  decay_biases_and_norms: true

learning_rate_scheduler:
  learning_rate: 0.003

trainer:
  train_iterations: 150
  eval_interval: 50
