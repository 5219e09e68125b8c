# FSDP2 on two machines with eight GPUs each. On each, add --machine_rank and --main_process_ip.
# --output_dir and HF_QAT_CACHE must be on a disk that all of them see.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
num_processes: 16
num_machines: 2
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: bf16
