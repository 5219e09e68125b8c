import os
import stat
import sys

import pytest


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o077, 0o600)])
@pytest.mark.parametrize("name", ["model", "checkpoint-1"])
@pytest.mark.parametrize("has_adapters", [False, True])
def test_saved_files_follow_the_umask(has_adapters, name, umask, mode, prepare, tmp_path):
    model = prepare()
    if has_adapters:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    before = os.umask(umask)
    try:
        model.save_pretrained(tmp_path / name)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / name).iterdir()} == {mode}
