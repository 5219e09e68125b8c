from hf_qat.integrations.transformers.trainer import read_ahead as read_ahead
