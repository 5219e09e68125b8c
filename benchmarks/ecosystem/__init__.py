"""Real models under other trainers and on other tasks."""
