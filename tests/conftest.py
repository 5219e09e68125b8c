import gc
import os
import tempfile
from functools import cache

# The libraries read these when they are imported. Tests neither reach the network nor use the user's caches.
_HOME = tempfile.TemporaryDirectory(prefix="hf_qat-tests-")
os.environ.update(HF_HOME=_HOME.name, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
for _name in ("HF_QAT_CACHE", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_TOKEN"):
    os.environ.pop(_name, None)

import pytest  # noqa: E402
import torch  # noqa: E402

from hf_qat import QATConfig  # noqa: E402
from tests import tiny  # noqa: E402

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


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return torch.device(request.param)


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=4, help="how many runs to kill at random moments")


def pytest_generate_tests(metafunc):
    if "kill_seed" in metafunc.fixturenames:
        metafunc.parametrize("kill_seed", range(metafunc.config.getoption("kills")))
