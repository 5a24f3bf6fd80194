# BYOL with a ResNet-20 on images of 32 x 32: about half an hour for 10,000 of them on one core.
# The data is CIFAR-100's binary version. For your own images, set data.train and data.validation.
workload: byol

architecture:
  backbone: cifar_resnet20_v1
  hidden_size: 512
  projection_size: 128
  probe:
    learning_rates: [0.3, 0.1, 0.03]

data:
  train: data/cifar-100-binary
  validation: data/cifar-100-binary
  image_size: 32
  held_out: 20
  first_view: {crop_min_scale: 0.2, blur: 0}
  second_view: {crop_min_scale: 0.2, blur: 0}

topology:
  global_batch_size: 128
  micro_batch_size: 32

optimizer:
  method: lars
  lars_form: byol
  gradient_clipping: 0

learning_rate_scheduler:
  learning_rate: 4
  learning_rate_base_batch_size: 256
  learning_rate_warmup_fraction: 0.05

training:
  weight_decay: 1.0e-6
  ema: {decay: 0.97, final_decay: 1, anneal_style: cosine}

trainer:
  train_epochs: 15

logger:
  log_dir: runs/byol-small
