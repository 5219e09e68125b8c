# One GPU. The recipe chooses bf16 or fp16 for it.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
num_machines: 1
mixed_precision: "no"
