"""The package works away from its checkout."""

import json
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest


@pytest.mark.parametrize("version", ["5.23.0", "6.0.0"])
def test_transformers_outside_the_declared_range_is_named(version, tmp_path, pytestconfig):
    (record := tmp_path / f"transformers-{version}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: transformers\nVersion: {version}\n")
    program = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import hf_qat"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    [declared] = [each for each in project["dependencies"] if each.startswith("transformers")]
    assert result.returncode
    assert f"found transformers=={version}" in result.stderr
    assert f'pip install "{declared}"' in result.stderr


@pytest.mark.slow
def test_the_wheel_alone_runs_the_job(source, tmp_path, pytestconfig):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(pytestconfig.rootpath / "hf_qat", project / "hf_qat")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(pytestconfig.rootpath / name, project)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=project, check=True)
    with zipfile.ZipFile(next(project.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    assert (site / "hf_qat/py.typed").exists()
    assert "hf-qat = hf_qat.cli:main" in next(site.glob("*/entry_points.txt")).read_text()

    # The editable install would fill in any module that the wheel lacks.
    program = (
        "import os, sys; from hf_qat.cli import main; main()\n"
        "files = [m.__file__ for name, m in sys.modules.items() if name.partition('.')[0] == 'hf_qat']\n"
        "assert all(file.startswith(os.getcwd()) for file in map(os.path.abspath, files))"
    )
    flags = [
        "--model_name_or_path",
        source(),
        "--output_dir",
        str(tmp_path / "out"),
        "--train_tokens",
        "2048",
    ]
    subprocess.run([sys.executable, "-c", program, "train", *flags], cwd=site, check=True)
    assert json.loads((tmp_path / "out/run.json").read_text())["kept"] in ("calibrated", "trained")
