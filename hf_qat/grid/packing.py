from hf_qat.grids.packing import pack, packed_width, unpack  # noqa: F401
