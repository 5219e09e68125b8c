"""Training text: read from files or the Hub, or written by the model itself."""
