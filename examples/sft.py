"""Supervised fine-tuning with TRL. Each line of the data has "messages", or "text".

python examples/sft.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --output_dir out
"""

from datasets import load_dataset
from transformers import AutoModelForCausalLM, HfArgumentParser
from trl import SFTConfig, SFTTrainer

from hf_qat import QATConfig, QuantizerPlugin

parser = HfArgumentParser(SFTConfig)
parser.add_argument("--model", required=True)
parser.add_argument("--data", required=True)
args, given = parser.parse_args_into_dataclasses()

model = AutoModelForCausalLM.from_pretrained(given.model, quantization_config=QATConfig())
data = load_dataset("json", data_files=given.data, split="train")
trainer = SFTTrainer(model, args, train_dataset=data, callbacks=[QuantizerPlugin()])
trainer.train()
trainer.save_model()  # packed INT4
