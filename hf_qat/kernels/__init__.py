"""Storage layouts and matrix products for packed weights, one per device."""
