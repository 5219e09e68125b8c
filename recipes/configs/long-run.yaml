# Distillation at 3 bits on 100 million tokens, for a GPU. See docs/long_runs.md.
# It has not been run at this size.
model_name_or_path: Qwen/Qwen3-1.7B
output_dir: outputs/Qwen3-1.7B-int3
bits: 3
dataset_name: HuggingFaceFW/fineweb-edu
dataset_config_name: sample-10BT
streaming: true
train_tokens: 1e8
max_length: 2048
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
# Held-out scores at each twentieth of the run, of which the best is kept.
eval_steps: 0.05
load_best_model_at_end: true
save_total_limit: 1
