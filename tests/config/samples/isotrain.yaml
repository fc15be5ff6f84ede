# Eight GPUs on two hosts
layout: tp=2,zero=1
precision:
  dtype: fp16
  deny: [lm_head, softmax]
  initial_scale: 1024
exact_random: true
timeout: 600
log_with: [jsonl, tensorboard]
log_dir: runs/café
launch:
  processes: 8
  hosts: 2
  main_address: node-01
  main_port: 29501
