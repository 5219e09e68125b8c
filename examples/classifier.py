"""A text classifier with a fresh head. Each line of the data has "text", and a "label" from 0 up.

python examples/classifier.py --model distilbert/distilbert-base-uncased --data rows.jsonl --output_dir out
"""

from datasets import load_dataset
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)

from hf_qat import QATConfig, QuantizerPlugin

parser = HfArgumentParser(TrainingArguments)
parser.add_argument("--model", required=True)
parser.add_argument("--data", required=True)
args, given = parser.parse_args_into_dataclasses()

tokenizer = AutoTokenizer.from_pretrained(given.model)
data = load_dataset("json", data_files=given.data, split="train")
data = data.map(lambda rows: tokenizer(rows["text"], truncation=True), batched=True)
model = AutoModelForSequenceClassification.from_pretrained(
    given.model, num_labels=max(data["label"]) + 1, quantization_config=QATConfig()
)
trainer = Trainer(model, args, train_dataset=data, processing_class=tokenizer, callbacks=[QuantizerPlugin()])
trainer.train()
trainer.save_model()  # packed INT4
