# Fine-tunes a Hugging Face GPT-2 or Llama on two pipeline stages.
#   megatrain launch configs/gpt-fine-tune.yml --set data.train=text.txt \
#     [--set architecture.pretrained=HuggingFaceTB/SmolLM2-135M-Instruct]
workload: gpt

architecture:
  pretrained: openai-community/gpt2

data:
  sequence_length: 128
  validation_fraction: 0.05

topology:
  pipe_parallel_size: 2
  global_batch_size: 8
  micro_batch_size: 2

learning_rate_scheduler:
  learning_rate: 1.0e-4
  learning_rate_warmup_fraction: 0.1
  learning_rate_decay_style: linear

training:
  weight_decay: 0.01

trainer:
  train_epochs: 1
  save_dir: runs/gpt-fine-tune/checkpoints
  save_interval_minutes: 30
  keep_checkpoints: 2

logger:
  log_dir: runs/gpt-fine-tune
