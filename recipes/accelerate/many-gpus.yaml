# Data parallel: each GPU holds the whole model. Set the count with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 4
num_machines: 1
mixed_precision: bf16
