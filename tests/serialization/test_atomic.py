import errno

import pytest

from hf_qat.errors import QATError
from hf_qat.serialization.atomic import atomic_file, atomic_folder


def write(target, text, as_folder, fails=False):
    with (atomic_folder if as_folder else atomic_file)(target, "--output") as draft:
        (draft / "notes.txt" if as_folder else draft).write_text(text)
        if fails:
            raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("as_folder", [False, True])
def test_a_failed_write_leaves_all_as_it_was(as_folder, tmp_path):
    target = tmp_path / "new/parent/out"
    with pytest.raises(QATError, match=r"No space left.*another --output"):
        write(target, "lost", as_folder, fails=True)
    assert not list(tmp_path.iterdir())

    write(target, "first", as_folder)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(QATError):
        write(target, "lost", as_folder, fails=True)
    assert sorted(tmp_path.rglob("*")) == before
    assert (target / "notes.txt" if as_folder else target).read_text() == "first"


@pytest.mark.parametrize("as_folder", [False, True])
def test_a_file_in_the_place_of_a_parent_is_named(as_folder, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(QATError, match="file is a file: choose another --output"):
        write(tmp_path / "file/out", "lost", as_folder)
