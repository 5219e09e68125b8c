# GPT-2, phase 2 of 3. The gate is the perplexity on the test split of WikiText-2, in 16 windows of 512 tokens,
# after training on its validation split. `make phases` passes both files.
model_name_or_path: outputs/gpt2-baseline
output_dir: outputs/gpt2-int8
train_tokens: 6144
max_perplexity: 18.89  # 0.5% over the baseline's gate
max_kl: 0.005
