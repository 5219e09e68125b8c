"""The model card of a finished run."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCardData
from huggingface_hub.repocard import metadata_load
from transformers.utils import cached_file

from hf_qat.formats.manifest import Manifest
from hf_qat.reporting.table import Result, results_table

_CARD = """\
---
{metadata}
---

# {name} in {widths}

Quantization-aware training by hf_qat made this model from {name}. The files hold exactly the integer codes
and scales that were scored below.

## Use

```python
{imports}from transformers import pipeline

generate = pipeline("text-generation", model="<this model's folder or Hub id>")
```

{needs}
`hf_qat.load_packed` keeps the weights packed in memory.

## Results

Scored on {text}. KL is from the float model, in nats per token. The files hold the {kept} model.

{table}

## Settings

{fence}json
{settings}
{fence}
"""


def write_card(
    folder: Path,
    manifest: Manifest,
    results: Sequence[Result],
    kept: str,
    text: str,
    settings: Mapping[str, Any],
) -> None:
    base = manifest.base_model or "a float model"
    on_hub = bool(manifest.base_model) and not Path(base).exists()
    bits = sorted({scheme.bits for scheme in manifest.schemes.values()})
    ancestry: dict[str, Any] = {"base_model": base, "base_model_relation": "quantized"} if on_hub else {}
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["hf_qat", "quantization-aware-training", *(f"int{width}" for width in bits)],
        **ancestry,
        **_licence(base),
    )
    is_stock = manifest.layout == "compressed-tensors"
    settings_text = json.dumps(settings, indent=2)
    card = _CARD.format(
        metadata=metadata.to_yaml(),
        name=_as_text(base if on_hub else Path(base).name),
        widths=" and ".join(f"INT{width}" for width in bits),
        imports="" if is_stock else "import hf_qat\n",
        needs=f"Loading needs the `{'compressed-tensors' if is_stock else 'hf_qat'}` package.",
        text=_as_text(text),
        kept=kept,
        table=results_table(results),
        fence="`" * max([3, *(len(run) + 1 for run in re.findall("`+", settings_text))]),
        settings=settings_text,
    )
    (folder / "README.md").write_text(card, encoding="utf-8")


def _as_text(words: str) -> str:
    """Character references mean the same in Markdown, HTML and templates: the character itself."""
    return re.sub(r"[^\w ,./-]|\b_|_\b", lambda match: f"&#{ord(match[0])};", words)


def _licence(model: str) -> dict[str, Any]:
    try:
        metadata = metadata_load(cached_file(model, "README.md")) or {}
    except (OSError, ValueError, TypeError, yaml.YAMLError):
        return {}
    return {key: metadata[key] for key in ("license", "license_name", "license_link") if key in metadata}
