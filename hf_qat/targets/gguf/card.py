"""What model cards say of a GGUF export, and of running it with llama.cpp."""

from hf_qat.serialization.card import RuntimeCard

_RUN_MACRO = """
{% macro llama_cpp(file, first=none) %}
{% set program = "llama-completion -m " ~ file | word %}
```sh
{% if first %}
{{ first }}
{% endif %}
{% if chats %}
{{ program }} --jinja -cnv --single-turn -n {{ reply_tokens }} -p "{{ parts.question }}"
```

For a conversation, give the same file and `--jinja` to `llama-cli` or `llama-server`.
{% else %}
{{ program }} -n {{ reply_tokens }} -p "Once upon a time"
```

`llama-server` takes the same file.
{% endif %}
{% endmacro %}
"""
_SECTION = """
{% if is_exported %}
llama.cpp reads `model.gguf`, which is among the files:

{{ llama_cpp("model.gguf") }}
{% else %}
llama.cpp reads a GGUF export:

{{ llama_cpp("model.gguf", parts.export("gguf", "model.gguf")) }}
{% endif %}
"""
_SUMMARY = """
{{ file | name | text }} is its export for llama.cpp, with exactly its codes and scales, and its tokenizer.
Do not pass the file through `llama-quantize`, which would round the weights again.
"""
_USAGE = """
In this folder:

{{ llama_cpp(file) }}
"""
CARD = RuntimeCard(
    "gguf", _RUN_MACRO + _SECTION, "as GGUF", _SUMMARY, _RUN_MACRO + _USAGE, ["gguf"], library_name="gguf"
)
