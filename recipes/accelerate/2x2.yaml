# Two replicas of a two-stage pipeline. Give the recipe --pipeline_stages 2.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 4
num_machines: 1
mixed_precision: bf16
