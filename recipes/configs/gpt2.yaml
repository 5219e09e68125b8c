# A third of GPT-2 is its tied embedding, so that is quantized too.
model_name_or_path: openai-community/gpt2
output_dir: outputs/gpt2-int4
embedding_bits: 4
