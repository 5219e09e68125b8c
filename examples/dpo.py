"""Preference training with TRL. Each line of the data has "prompt", "chosen" and "rejected".

python examples/dpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data pairs.jsonl --output_dir out
"""

from datasets import load_dataset
from transformers import AutoModelForCausalLM, HfArgumentParser
from trl import DPOConfig, DPOTrainer

from hf_qat import QATConfig, QuantizerPlugin

parser = HfArgumentParser(DPOConfig)
parser.add_argument("--model", required=True)
parser.add_argument("--data", required=True)
args, given = parser.parse_args_into_dataclasses()

model = AutoModelForCausalLM.from_pretrained(given.model, quantization_config=QATConfig())
data = load_dataset("json", data_files=given.data, split="train")
# TRL loads the float model as the reference.
trainer = DPOTrainer(model, args=args, train_dataset=data, callbacks=[QuantizerPlugin()])
trainer.train()
trainer.save_model()  # packed INT4
