"""What a run or a saved model shows its user."""
