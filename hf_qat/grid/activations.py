from hf_qat.grids.activations import DYNAMIC_V1, HALF_RANGE, fake_quantize_inputs, round_inputs  # noqa: F401
