"""Takes the user's own chats and prompts out of the files of a run, on their way to the Hub."""

import json
import re
from pathlib import Path, PurePosixPath

from hf_qat.formats.folder import json_bytes

# The report's template writes these marks. The text between them is escaped, and so cannot hold one.
_PRIVATE_PART = re.compile(rb"<!-- private -->.*?(<!-- /private -->|\Z)", re.DOTALL)
_PRIVATE_KEYS = {"findings", "samples"}


def without_private(name: str, content: Path | bytes) -> Path | bytes:
    """What to upload under this name: `content` itself, unless it is a run's report or record."""
    name = PurePosixPath(name).name
    if name != "run.json" and not name.endswith(".html"):
        return content
    text = content.read_bytes() if isinstance(content, Path) else content
    if name != "run.json":
        return _PRIVATE_PART.sub(b"", text) if _PRIVATE_PART.search(text) else content
    try:
        record = json.loads(text)
    except ValueError:  # somebody else's file
        return content
    if not (isinstance(record, dict) and {"command", "samples"} <= record.keys()):
        return content
    return json_bytes({key: value for key, value in record.items() if key not in _PRIVATE_KEYS})
