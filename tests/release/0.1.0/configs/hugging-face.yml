# A script that embeds the engine: a Hugging Face model, unmodified, on two pipeline stages.
# Launch it from the repository's root, with --set data.train=text.txt.
runner:
  script: examples/hugging_face/fine_tune.py

architecture:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora_rank: null

data:
  sequence_length: 128

topology:
  pipe_parallel_size: 2
  global_batch_size: 8
  micro_batch_size: 2

learning_rate_scheduler:
  learning_rate: 1.0e-4
  learning_rate_warmup_fraction: 0.1
  learning_rate_decay_style: linear

trainer:
  train_epochs: 1
  save_dir: runs/hugging-face/checkpoints

logger:
  log_dir: runs/hugging-face
