"""Small tasks for lm-evaluation-harness, whose data is in a local file."""

import json

import yaml

from tests import tiny

CHOICES = ["a", "e", "o", "u"]
QUESTIONS = [{"text": text, "label": index % 4} for index, text in enumerate(tiny.sentences(24))]
_KINDS = {
    "pick": {
        "output_type": "multiple_choice",
        "doc_to_choice": CHOICES,
        "doc_to_target": "label",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}}",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{written}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 1},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_task(folder, kind="pick", questions=QUESTIONS, **changes):
    folder.mkdir(exist_ok=True)
    (data := folder / f"{kind}.jsonl").write_text("\n".join(map(json.dumps, questions)))
    task = {"task": kind, "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    task |= {"test_split": "test", "doc_to_text": "{{text}}", **_KINDS[kind], **changes}
    (file := folder / f"{task['task']}.yaml").write_text(yaml.safe_dump(task))
    return str(file)
