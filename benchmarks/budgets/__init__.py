"""What training on fresh tokens gains over calibration, as the budget grows."""
