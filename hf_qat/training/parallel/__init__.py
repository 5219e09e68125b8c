"""Training a model that no process holds whole: sharded by FSDP2, or split into pipeline stages."""
