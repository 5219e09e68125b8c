# The quick start. Any flag can be a key here, and flags on the command line win.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
output_dir: outputs/SmolLM2-135M-int4
