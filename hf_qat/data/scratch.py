"""Being replaced by `cache_entry`."""

from hf_qat.formats.cache_folder import cache_entry as writing

__all__ = ["writing"]
