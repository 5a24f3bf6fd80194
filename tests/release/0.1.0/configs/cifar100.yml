# ResNet-20 on CIFAR-100, with gradients sent whole: BytePS's recipe, in 20 epochs for its 200.
# The data is CIFAR-100's binary version. For your copy, set data.train and data.validation.
workload: image-classifier

architecture:
  model: cifar_resnet20_v2

data:
  train: data/cifar-100-binary
  validation: data/cifar-100-binary

topology:
  data_parallel_size: 2
  micro_batch_size: 32

optimizer:
  method: sgd
  momentum: 0.9
  nesterov: true
  decay_biases_and_norms: true
  gradient_clipping: 0

learning_rate_scheduler:
  learning_rate: 0.1
  learning_rate_decay_style: step
  learning_rate_milestone_epochs: [10, 15]

training:
  weight_decay: 0.0005

trainer:
  train_epochs: 20

logger:
  log_dir: runs/cifar100
