"""Training data: token sequences that are read from files or the Hub, or written by the model itself.

A *row* is a row of a table or of JSON. It becomes a *document*: a text, or an *example* such as a chat.
Documents are tokenized into *sequences*, each of which the model sees on its own.
"""
