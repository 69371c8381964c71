"""What a pod adds to a container. Most of these need the cluster that `make test-kubernetes` starts."""

# ruff: noqa: F811

import dataclasses
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from swe17_jax.errors import SandboxError
from swe17_jax.grading.verifier import Verifier
from swe17_jax.records import Task
from swe17_jax.sandbox import SandboxConfig, check_sandbox, open_sandbox, pods
from swe17_jax.sandbox.workspace import at_start
from tests.support.containers import CONTAINERS, image, pod, podman  # noqa: F401
from tests.support.kubernetes import SERVICE

needs_cluster = pytest.mark.skipif("pod" not in CONTAINERS, reason="there is no cluster")


def kubectl(*args):
    where = f"--kubeconfig={os.environ['SWE17_TEST_ADMIN']}", "--namespace=swe17-sandboxes"
    return subprocess.check_output(["kubectl", *where, *args])


def live_pods():
    found = json.loads(kubectl("get", "pods", "--output=json"))["items"]
    return [each for each in found if "deletionTimestamp" not in each["metadata"]]


@pytest.fixture
def task(pod):
    return Task("t", "", {}, {}, image=pod[1]())


def test_the_pod_and_the_rules_are_valid_and_the_rules_select_it():
    rules = list(yaml.safe_load_all((Path(__file__).parents[2] / "launch/sandboxes.yaml").read_text()))
    off, on = (pods.manifest(SandboxConfig(network=network), "a", "b:1") for network in ("verifier", "all"))
    for manifest in (*rules, on):
        kubernetes_validate.validate(manifest, kubernetes_validate.utils.latest_version(), strict=True)
    opened = rules[-1]["spec"]["podSelector"]["matchLabels"].items()
    assert opened <= on["metadata"]["labels"].items() and not opened <= off["metadata"]["labels"].items()
    assert rules[0]["metadata"]["name"] == SandboxConfig().namespace


def test_a_missing_client_or_image_is_named(monkeypatch):
    with pytest.raises(SandboxError, match=r"needs --sandbox\.image"):
        open_sandbox(SandboxConfig(kind="kubernetes"))
    monkeypatch.setitem(sys.modules, "kubernetes", None)
    with pytest.raises(SandboxError, match=r"swe17_jax\[kubernetes\]"):
        check_sandbox(SandboxConfig(kind="kubernetes"))


@needs_cluster
def test_a_task_without_an_image_gets_the_default_one(pod, task):
    config = dataclasses.replace(pod[0], image=task.image)
    check_sandbox(config)
    plain = Task("t", "", {"a": "1"}, {"a": "2"}, command="grep 2 a")
    assert [Verifier(plain, config).grade(files).reward for files in ({}, plain.solution)] == [0, 1]
    assert not live_pods()


@needs_cluster
def test_the_rights_end_at_the_namespace(pod):
    with pytest.raises(SandboxError, match="'default'.*forbidden"):  # noqa: RUF043
        check_sandbox(dataclasses.replace(pod[0], namespace="default"))


@needs_cluster
def test_a_cluster_that_lets_pods_out_is_refused(pod, task, monkeypatch):
    monkeypatch.setattr(pods, "_isolating", set())
    subprocess.run(["ip", "address", "add", SERVICE, "dev", "lo"], check=True)
    try:
        with socket.create_server((SERVICE, 443)), pytest.raises(SandboxError, match="can reach the network"):
            open_sandbox(pod[0], task)
    finally:
        subprocess.run(["ip", "address", "del", f"{SERVICE}/32", "dev", "lo"], check=True)
    assert not live_pods()


@needs_cluster
def test_only_the_verifier_is_labelled_for_the_network_and_nothing_is_logged(pod, task):
    config = dataclasses.replace(pod[0], network="verifier")
    with at_start(config, dataclasses.replace(task, in_place=True)) as sandbox:
        [before] = live_pods()
        sandbox.hand_to_verifier(64)
        [after] = live_pods()
        assert [each["metadata"]["labels"]["swe17/network"] for each in (before, after)] == ["off", "on"]
        assert sandbox.run(["sh", "-c", "echo hidden"]).stdout and not kubectl(
            "logs", after["metadata"]["name"]
        )


@needs_cluster
def test_a_pod_that_is_taken_away_is_no_score(pod, task):
    with at_start(pod[0], task) as sandbox:
        kubectl("delete", "pods", "--all", "--wait=false")
        with pytest.raises(SandboxError):
            sandbox.run(["sleep", "50"])


@needs_cluster
def test_too_much_memory_is_the_commands_failure(pod, task):
    hog = "import time; a = b'x' * (90 << 20); time.sleep(5)"
    with at_start(dataclasses.replace(pod[0], memory_mb=128), task) as sandbox:
        outcome = sandbox.run(["bash", "-c", 'python -c "$0" & python -c "$0" && wait $!', hog])
        assert outcome.exit_code == 137 and not outcome.timed_out


@needs_cluster
def test_a_killed_hosts_pod_ends_and_the_next_host_deletes_it(pod, task):
    code = f"""
from swe17_jax.records import Task
from swe17_jax.sandbox import SandboxConfig, open_sandbox, pods
sandbox = open_sandbox({pod[0]!r}, Task("t", "", {{}}, {{}}, image={task.image!r}))
print(flush=True)
sandbox.run(["sleep", "999"])
"""
    with at_start(pod[0], task) as idle:
        with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as child:
            assert child.stdout.readline() and len(live_pods()) == 2
            child.kill()
        for _ in range(60):
            check_sandbox(pod[0], [task])
            if len(live_pods()) == 1:
                break
            time.sleep(3)
        assert len(live_pods()) == 1 and idle.run(["true"]).exit_code == 0
