import gc
import os
import shutil
import tempfile
from functools import cache

# The libraries read these when they are imported. Tests neither reach the network nor use the user's caches.
_HOME = tempfile.TemporaryDirectory(prefix="hf_qat-tests-")
os.environ.update(HF_HOME=_HOME.name, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
for _name in ("HF_QAT_CACHE", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_TOKEN"):
    os.environ.pop(_name, None)
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"

import huggingface_hub.hf_api  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from huggingface_hub import constants  # noqa: E402

from hf_qat import QATConfig  # noqa: E402
from tests import tiny  # noqa: E402
from tests.hub import TOKEN, stand_in_hub  # noqa: E402

gc.freeze()  # each collection would otherwise go through all that the libraries hold
torch.set_num_threads(1)  # tiny tensors gain nothing from more, and a busy machine makes threads crawl


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """The folder of a tiny float model."""

    @cache
    def folder(architecture="llama", dtype=torch.float32, **changes):
        path = tmp_path_factory.mktemp(architecture)
        tiny.build(architecture, **changes).to(dtype).save_pretrained(path)
        tiny.tokenizer().save_pretrained(path)
        return str(path)

    return folder


@pytest.fixture
def prepare(source):
    """A tiny model, loaded for QAT."""

    def load(architecture="llama", dtype=torch.float32, **settings):
        config = QATConfig(**settings)
        return tiny.auto_class(architecture).from_pretrained(
            source(architecture, dtype), quantization_config=config
        )

    return load


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """A Hub on loopback, which this process and its children use in the place of the real one."""
    with stand_in_hub() as server:
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path_factory.mktemp("hub")),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        for api in transformers.utils.hub.hf_api(), huggingface_hub.hf_api.api:
            monkeypatch.setattr(api, "endpoint", server.url)
        variables = {
            "HF_ENDPOINT": server.url,
            "HF_TOKEN": TOKEN,
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
        }
        for name in "HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_UPDATE_CHECK", "DISABLE_SAFETENSORS_CONVERSION":
            variables[name] = "1"
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return torch.device(request.param)


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=2, help="how many runs to kill at random moments")
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked as slow")


def pytest_collection_modifyitems(config, items):
    def is_slow(item):
        mark = item.get_closest_marker("slow")
        case = item.name.removeprefix(item.originalname)
        return mark is not None and (not mark.args or any(word in case for word in mark.args))

    if not config.getoption("slow"):
        config.hook.pytest_deselected(items=list(filter(is_slow, items)))
        items[:] = [item for item in items if not is_slow(item)]


def pytest_generate_tests(metafunc):
    if "kill_seed" in metafunc.fixturenames:
        metafunc.parametrize("kill_seed", range(metafunc.config.getoption("kills")))
