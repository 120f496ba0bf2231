"""Keeps the tests off the network and out of the user's caches."""

import atexit
import os
import shutil
import tempfile

import jax
import pytest

from tests.support.server import Server

# The Hub client reads these when it is first imported.
_hub, _home = Server(), tempfile.mkdtemp(prefix="zoo-tests-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)
for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
    del os.environ[name]
os.environ |= {"HF_ENDPOINT": _hub.url, "HF_HOME": _home, "ZOO_CACHE": _home, "no_proxy": "127.0.0.1"}
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 8)


def pytest_configure(config):
    """Most of the suite's time is LLVM optimising programs that run once. Set XLA_FLAGS to let it."""
    if config.option.markexpr != "gpu" and "XLA_FLAGS" not in os.environ:
        os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
        jax.jit(lambda: 0)()  # XLA reads its flags once. Subprocesses compile as users' do.
        del os.environ["XLA_FLAGS"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The Hub, with no repositories and an empty cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    _hub.reset()
    return _hub


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A server that is not the Hub, and an empty download cache."""
    monkeypatch.setenv("ZOO_CACHE", str(tmp_path / "cache"))
    with Server() as running:
        yield running
        running.shutdown()


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles."""
    events = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    if item.get_closest_marker("thorough") and jax.__version_info__ < (0, 11):
        pytest.skip("left to newer jaxes, which compile it sooner")
