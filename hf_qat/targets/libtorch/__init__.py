"""The AOTInductor packages that LibTorch loads."""
