"""Renders chats with a chat template, and finds which of their tokens are replies."""
