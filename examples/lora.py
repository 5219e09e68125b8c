"""Supervised fine-tuning with PEFT's LoRA, which is trained inside the quantizer and saved merged.

python examples/lora.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --output_dir out \\
    --learning_rate 2e-4
"""

from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, HfArgumentParser
from trl import SFTConfig, SFTTrainer

from hf_qat import QATConfig, QuantizerPlugin

parser = HfArgumentParser(SFTConfig)
parser.add_argument("--model", required=True)
parser.add_argument("--data", required=True)
args, given = parser.parse_args_into_dataclasses()

model = AutoModelForCausalLM.from_pretrained(given.model, quantization_config=QATConfig())
data = load_dataset("json", data_files=given.data, split="train")
lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
trainer = SFTTrainer(model, args, train_dataset=data, peft_config=lora, callbacks=[QuantizerPlugin()])
trainer.train()
trainer.save_model()  # packed INT4
