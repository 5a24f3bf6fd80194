runner: {script: after.py}
topology: {pipe_parallel_size: 2, data_parallel_size: 2, global_batch_size: 32, micro_batch_size: 4}
learning_rate_scheduler: {learning_rate: 0.01, learning_rate_decay_style: constant}
optimizer: {gradient_clipping: 0, beta2: 0.999, decay_biases_and_norms: true}
training: {weight_decay: 0.01}
