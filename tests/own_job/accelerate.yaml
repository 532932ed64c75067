compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  gradient_accumulation_steps: 2
  gradient_clipping: 1.0
  zero3_init_flag: false
  zero3_save_16bit_model: true
mixed_precision: 'no'
num_machines: 1
num_processes: 8
