"""Being replaced by `atomic`."""

from hf_qat.formats.atomic import atomic_folder as staged
from hf_qat.formats.atomic import link_or_copy, move_files, visible_files
from hf_qat.formats.record import LocalFolder

__all__ = ["LocalFolder", "link_or_copy", "move_files", "staged", "visible_files"]
