# Processes on CPUs, over gloo. MULTI_CPU would start only one of them unless MPI is set up.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
num_machines: 1
mixed_precision: "no"
