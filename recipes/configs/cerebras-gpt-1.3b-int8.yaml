# Cerebras-GPT-1.3B, phase 2 of 3. The gate is the perplexity on the test split of WikiText-2 (raw), in 16 windows
# of 2,048 tokens, after training on its train split. `make phases` passes both files. The gates are the
# project's goals: these configs have not been run on the real weights.
model_name_or_path: outputs/cerebras-gpt-1.3b-baseline
output_dir: outputs/cerebras-gpt-1.3b-int8
max_length: 2048
embedding_bits: 8
train_tokens: 65536
max_perplexity: 16
