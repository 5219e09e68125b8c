# GPT-2, phase 3 of 3. The gate is the perplexity on the test split of WikiText-2, in 16 windows of 512 tokens,
# after training on its validation split. `make phases` passes both files.
model_name_or_path: outputs/gpt2-int8
output_dir: outputs/gpt2-int4
embedding_bits: 4
max_perplexity: 19.93  # 6% over the baseline's gate
