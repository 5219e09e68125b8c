# FSDP2: each GPU holds a slice of the model. The recipe does the wrapping, block by block.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
num_processes: 4
num_machines: 1
mixed_precision: bf16
