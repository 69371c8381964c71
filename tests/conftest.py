import contextlib
import os

import jax
import pytest
from huggingface_hub import constants

from tests.support.bucket import Bucket, NoNamespace

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)

# The longest files start first, so that neither worker is left with one at the end.
_LONGEST = ("test_apart.py", "test_tiny.py", "test_meshes.py", "test_engine.py", "test_step.py")
# These train for long, or hold the bits of the programs that users get.
_OPTIMISED = ("test_tiny.py", "test_long.py", "test_released.py", "test_jax_engine.py", "test_compiling.py")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: (*_LONGEST, item.path.name).index(item.path.name))


@pytest.fixture(autouse=True, scope="session")
def compile_once(tmp_path_factory):
    """Many tests, and the processes that they start, compile the same programs."""
    own = tmp_path_factory.getbasetemp()
    folder = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "compiled")
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", folder)
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        yield


@pytest.fixture(autouse=True, scope="module")
def quick_compiles(request):
    """Most programs here are compiled to run once, and LLVM's optimiser is a third of their time."""
    jax.config.update("jax_disable_most_optimizations", request.path.name not in _OPTIMISED)


@pytest.fixture
def laptop(monkeypatch):
    """One device. Eight simulated ones make a whole run several times slower."""
    first = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda: first)


@pytest.fixture
def bucket(tmp_path_factory, monkeypatch):
    """An empty emulated bucket, which this process and its children reach in place of GCS."""
    with contextlib.ExitStack() as stack:
        try:
            made = stack.enter_context(Bucket(tmp_path_factory.mktemp("bucket")))
        except NoNamespace as error:
            pytest.skip(str(error))
        monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
        for name, value in made.environment.items():
            monkeypatch.setenv(name, value)
        yield made


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """Keeps journals out of the user's cache, and the hub's downloads where they are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
