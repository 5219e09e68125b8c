# GPT-2, phase 1 of 3. The gate is the perplexity on the test split of WikiText-2, in 16 windows of 512 tokens,
# after training on its validation split. `make phases` passes both files.
model_name_or_path: openai-community/gpt2
output_dir: outputs/gpt2-baseline
train_tokens: 32768
max_perplexity: 18.8  # the measured 18.53, and 1.5% for other machines
