"""An export that cannot be right leaves nothing behind, and harms nothing."""

import errno

import pytest
from safetensors.torch import load_file, save_file

from hf_qat.cli import main
from hf_qat.errors import QATError
from hf_qat.targets import tensor_file
from hf_qat.targets.gguf import container
from hf_qat.targets.table import EXPORTS, export

every_target = pytest.mark.parametrize("target", list(EXPORTS))
# LibTorch's export compiles, and has these tests in its own file.
every_writer = pytest.mark.parametrize("target", [name for name in EXPORTS if name != "libtorch"])


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def flip_a_bit(tensor, real=tensor_file.raw_bytes):
    data = bytearray(real(tensor))
    data[-1] ^= 1
    return data


def fill_the_disk(tensor):
    raise OSError(errno.ENOSPC, "No space left on device")


@every_writer
@pytest.mark.parametrize(("fault", "cause"), [(flip_a_bit, "read back"), (fill_the_disk, "No space")])
def test_a_failure_keeps_the_earlier_export(save, tmp_path, monkeypatch, target, fault, cause):
    _, folder = save()
    export(folder, target, tmp_path / "out")
    before = contents(tmp_path)
    for module in (tensor_file, container):
        monkeypatch.setattr(module, "raw_bytes", fault)
    for output in ("out", "new/out"):
        with pytest.raises(QATError, match=cause):
            export(folder, target, tmp_path / output)
    assert contents(tmp_path) == before


@every_writer
def test_only_an_earlier_export_is_replaced(save, tmp_path, target):
    _, folder = save()
    before = contents(tmp_path)
    for output in (folder, folder / "config.json", folder / "config.json/out", tmp_path / "original"):
        with pytest.raises(QATError, match=r"give a new|another --output"):
            export(folder, target, output)
    assert contents(tmp_path) == before

    export(folder, target, tmp_path / "out")
    export(save(bits=8)[1], target, tmp_path / "out")
    export(folder, target, tmp_path / "fresh")
    weights = {"gguf": "", "onnx": "model.onnx.safetensors"}.get(target, "model.safetensors")
    assert (tmp_path / "out" / weights).read_bytes() == (tmp_path / "fresh" / weights).read_bytes()


@every_target
def test_quantized_activations_are_not_dropped(save, tmp_path, target):
    with pytest.raises(QATError, match="without activations"):
        export(save(bits=8, activations="int8")[1], target, tmp_path / "out")


def test_a_damaged_model_is_refused(save, tmp_path):
    _, folder = save()
    tensors = load_file(file := folder / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    tensors["model.norm.weight"][0] = float("nan")
    save_file(tensors, file)
    with pytest.raises(QATError, match="holds NaN"):
        export(folder, "gguf", tmp_path / "out")
    del tensors["model.layers.1.mlp.up_proj.weight_scale"]
    save_file(tensors, file)
    with pytest.raises(QATError, match=r"lacks 1 .* model.layers.1.mlp.up_proj.weight_scale"):
        export(folder, "gguf", tmp_path / "out")
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(QATError, match="cannot be read"):
        export(folder, "gguf", tmp_path / "out")


def test_the_command(save, source, tmp_path, capsys):
    folder, output = str(save()[1]), tmp_path / "model.gguf"
    for model, target, cause in [
        (source(), "gguf", "float model"),
        (folder, "vllm", "vllm serve"),
        (folder, "coreml", "'libtorch', 'gptq' or 'float'"),
    ]:
        with pytest.raises(SystemExit) as stop:
            main(["export", model, "--target", target, "--output", str(output)])
        assert cause in f"{stop.value} {capsys.readouterr().err}"
    assert not output.exists()
    main(["export", folder, "--target", "gguf", "--output", str(output)])
    assert output.read_bytes().startswith(b"GGUF")
