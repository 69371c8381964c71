import contextlib

import jax
import pytest

from tests.bucket import Bucket, NoNamespace

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)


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
