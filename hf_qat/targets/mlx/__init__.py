"""The folders that mlx-lm loads."""
