"""Moved: import these from their own modules."""

# ruff: noqa: F401
from hf_qat.integrations.fsdp import Twin, make_shardable
from hf_qat.layers.shards import empty_like, fill_shard, is_sharded, stock_class, whole
