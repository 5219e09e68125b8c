"""Small data files, and short ways to read them."""

import json

from hf_qat.data.documents import read_file, read_files
from hf_qat.data.pool import SequencePlan
from hf_qat.data.prepared import prepare_sequences
from hf_qat.data.readers.reading import Reading
from tests import tiny

TEMPLATE = (
    "{% if tools %}[tools]{{ tools | map(attribute='name') | join }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments.city }}){% endfor %}"
    "<end>{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def chat_tokenizer(template=TEMPLATE):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template, tokenizer.pad_token = template, tokenizer.eos_token
    return tokenizer


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write(path, content):
    """Bytes as they are, text as UTF-8, and a list of rows as JSONL."""
    content = jsonl(content) if isinstance(content, list) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def texts(path, **flags):
    return [document.text for document in read_file(str(path), Reading(**flags))]


def prepared(path, length=32, rows=None, tokenizer=None, masks=False, seed=0, **flags):
    documents = read_files([str(path)], Reading(**flags), length, masks)
    return prepare_sequences(
        documents, tokenizer or tiny.tokenizer(), SequencePlan(length, rows and rows * length, seed, masks)
    )
