"""All code that relies on another library's hooks or private names: transformers, PEFT, TRL and FSDP."""
