# A small data2vec for speech: about half an hour on one core.
# Set data.train to a folder of WAV or FLAC files, or to a tsv manifest.
workload: data2vec

architecture:
  feature_encoder_spec: "[(64, 40, 20)] + [(64, 4, 2)] * 4"
  embed_dim: 128
  num_heads: 4
  prenet_depth: 1
  depth: 3
  conv_pos_depth: 2
  conv_pos_width: 18
  conv_pos_groups: 8
  decoder_dim: 64
  decoder_layers: 2
  decoder_kernel: 5
  decoder_groups: 4
  dropout: 0
  clone_batch: 4
  mask_length: 3
  average_top_k_layers: 3
  guard_after: 500

data:
  train: data/speech
  max_tokens: 64000
  max_sample_size: 32000
  min_sample_size: 3200

topology:
  global_batch_size: 4
  micro_batch_size: 1

optimizer:
  beta2: 0.98
  eps: 1.0e-6
  groups: [{params: "*.alibi_scale", weight_decay: 0}]

learning_rate_scheduler:
  learning_rate: 0.001
  learning_rate_warmup_fraction: 0.05

training:
  weight_decay: 0.01
  ema: {decay: 0.99, final_decay: 0.999}

trainer:
  train_iterations: 4000

logger:
  log_dir: runs/data2vec-small
