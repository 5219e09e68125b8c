"""What a saved model holds, in words."""

from collections import Counter
from collections.abc import Iterator

from hf_qat.layers.plan import Plan
from hf_qat.layers.summary import describe_plan, megabytes
from hf_qat.serialization.source import Source

_READERS = {
    "compressed-tensors": "stock transformers, with the compressed-tensors package",
    "int-quantized": "stock transformers, with the compressed-tensors package",
    "packed": "transformers, after `import hf_qat`",
    "checkpoint": "transformers, after `import hf_qat`; it holds latent weights for further training",
}


def describe_grids(source: Source | None) -> str:
    """Counts a model's layers by their scheme, in one line. `source` is None for an export."""
    if source is None:
        return "an export's weights"
    if source.manifest is None:
        return "float weights"
    counts = Counter(map(str, source.manifest.schemes.values()))
    return "; ".join(f"{count} layer{'s' * (count > 1)} of {scheme}" for scheme, count in counts.items())


def describe_model(source: Source) -> Iterator[str]:
    manifest, ancestor = source.require_manifest(), source.ancestor
    yield f"Format: {manifest.layout}, version {manifest.version}, float tensors in {manifest.dtype}"
    yield f"Loads in: {_READERS[manifest.layout]}"
    yield f"Float model: {ancestor.name if ancestor else 'unknown'}"
    if ancestor and ancestor.revision:
        yield f"Its commit: {ancestor.revision}"
    yield f"Weights: {megabytes(source.weight_bytes())}"
    yield from describe_plan(Plan(manifest.schemes, manifest.tied_to, manifest.left_in_float))
    for user, owner in manifest.tied_to.items():
        yield f"Tied: {user} uses the weight of {owner}"
    for key, value in manifest.settings.get("recipe", {}).items():
        yield f"Recipe: {key} = {value}"
