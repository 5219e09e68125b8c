"""From the bytes of a file to its documents. `data.documents` is the way in."""
