"""The two ways to run an image. Import every fixture here. Each gives a config, and `image` for it."""

import os
import subprocess

import pytest

from swe17_jax.sandbox import SandboxConfig
from tests.support.images import image, podman  # noqa: F401

# `make test-kubernetes` runs the tests beside a cluster, and sets this to the command that gives it an image.
_LOAD_IMAGE = os.environ.get("SWE17_TEST_LOAD_IMAGE")
CONTAINERS = ("container", "pod") if _LOAD_IMAGE else ("container",)


@pytest.fixture
def container(podman, image):  # noqa: F811
    return SandboxConfig(container=podman, timeout_s=60), image


@pytest.fixture(scope="session")
def pod(podman, image):  # noqa: F811
    loaded = set()

    def build(*args, **kwargs):
        name = image(*args, **kwargs)
        if name not in loaded:
            archive = subprocess.run([podman, "save", name], capture_output=True, check=True).stdout
            subprocess.run(_LOAD_IMAGE.split(), input=archive, capture_output=True, check=True)
            loaded.add(name)
        return name

    return SandboxConfig(kind="kubernetes", timeout_s=60, cpus=0.25), build
