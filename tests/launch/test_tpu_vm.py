import json
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from swe17_jax.commands.flags import parse
from swe17_jax.config import RunConfig

START = ["prepare my-model", "run my-model"]
DONE = {"status": 0}
_DOCKER = """
case $1 in
    container) test -e container; exit ;;
    inspect) cat container; exit ;;
    pull) test ! -e no-image || exit ;;
    create) test ! -e container || test -e shared || exit
        echo created >container; printf '%s\\0' "$@" >created ;;
    start) echo running >container ;;
    rm) rm -f container ;;
    wait) echo "$STATUS" ;;
esac
echo "$1" >>docker.log
"""


@pytest.fixture
def cloud(launch, program):
    """Runs the script against a fake gcloud. The reply's `log` is what was asked of that."""
    program("gcloud", Path(__file__).with_name("fake_gcloud.py").read_text(), f"{sys.executable} -S")
    program("sudo", 'exec "$@"')
    program("docker", _DOCKER)
    program("mountpoint", "exit 1")
    for name in ("mkdir", "gcsfuse"):
        program(name, f'echo "$@" >>{name}.log')

    def run(*args, runs=(DONE,), creates=("READY",) * 3, states=("absent",), **options):
        world = {"runs": runs, "creates": creates, "states": states, "nodes": ["my-model"], "log": []}
        Path("cloud.json").write_text(json.dumps(world))
        reply = launch("tpu_vm.py", "train", "--zone=z", "--poll_s=0.03", *args, **options)
        if "start" not in options:
            assert "Traceback" not in reply.stderr
            reply.log = json.loads(Path("cloud.json").read_text())["log"]
        return reply

    return run


def test_a_run_gets_its_flags_and_mounts_and_its_tpus_are_deleted(cloud):
    odd = "/a  b; 'c' \"d\" $(e) `f` $G * \\"
    reply = cloud(f"--env=A={odd}", "--", f"--tasks={odd}", "--model=gs://models/big")
    assert (reply.returncode, reply.log) == (0, ["create", *START, "delete"])
    words = Path("created").read_text().split("\0")[:-1]
    image = words.index("us-docker.pkg.dev/p/r/swe17:1")
    assert {f"--env=A={odd}", "--volume=/gcs/models:/gcs/models:ro", "--privileged"} <= set(words[:image])
    config = parse("", words[image + 2 :], RunConfig())
    assert (words[image + 1], config.tasks, config.model) == ("train", odd, "/gcs/models/big")
    assert (config.run_dir, config.world.coordinator) == ("gs://runs/one", "auto")
    assert Path("gcsfuse.log").read_text().endswith(" models /gcs/models\n")


@pytest.mark.parametrize(
    "event, then",
    [
        ({"status": 255, "states": ["SUSPENDING", "SUSPENDED"]}, ["delete", "create"]),
        ({"states": ["PREEMPTED"]}, ["delete", "create"]),
        ({"status": 1, "states": ["maintenance"] * 3 + ["READY"]}, []),
        ({"status": 130}, []),
    ],
)
def test_a_preemption_costs_no_restart(cloud, event, then):
    reply = cloud("--max_restarts=0", runs=[event, DONE])
    assert (reply.returncode, reply.log) == (0, ["create", *START, *then, *START, "delete"])


def test_an_error_does_not_loop_for_ever(cloud):
    reply = cloud("--max_restarts=1", "--keep", runs=[{"status": 1}] * 3, states=["READY"])
    assert (reply.returncode, reply.log) == (1, START * 2)
    assert "giving up" in reply.stderr and "queued-resources delete my-model" in reply.stderr
    start = ["create", "start", "logs", "wait"]
    assert Path("docker.log").read_text().split() == ["pull", *start, "pull", "stop", "rm", *start]


def test_requests_that_fail_are_counted(cloud):
    reply = cloud("--max_restarts=1", creates=["FAILED", "refused"])
    assert (reply.returncode, reply.log) == (1, ["create", "delete", "create"])


def test_no_role_starts_unless_every_worker_is_ready(cloud):
    Path("no-image").touch()
    reply = cloud("--max_restarts=0")
    assert (reply.returncode, reply.log) == (1, ["create", "prepare my-model", "delete"])


def test_an_outage_is_not_taken_for_lost_tpus(cloud):
    reply = cloud("--max_restarts=0", states=["", "PROVISIONING", "offline", "offline", "READY"])
    assert (reply.returncode, reply.log) == (0, [*START, "delete"])
    reply = cloud(states=["offline"])
    assert (reply.returncode, reply.log) == (1, []) and "check the login" in reply.stderr


def test_every_slice_is_started_and_one_can_fail_them_all(cloud):
    Path("shared").touch()  # the slices have one fake docker between them
    reply = cloud("--slices=2", "--max_restarts=0", runs=[{}, {"status": 1}])
    assert reply.returncode == 1
    assert sorted(reply.log[1:3]) == ["prepare my-model-0", "prepare my-model-1"]
    assert sorted(reply.log[3:5]) == ["run my-model-0", "run my-model-1"]


def test_an_interrupt_leaves_the_tpus_and_says_how_to_delete_them(cloud):
    with cloud(runs=[{}], states=["READY"], start=subprocess.Popen) as process:
        while "run my-model" not in Path("cloud.json").read_text() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)
        _, err = process.communicate(timeout=30)  # it would wait for an ssh that was left behind
    assert process.returncode == 130 and "queued-resources delete my-model" in err
    assert "delete" not in Path("cloud.json").read_text()


def test_a_repeated_ssh_command_does_not_start_the_role_again(cloud, monkeypatch):
    monkeypatch.setenv("STATUS", "7")
    Path("container").write_text("exited\n")
    assert subprocess.call(["bash", Path(__file__).parents[2] / "launch/worker.sh", "run"]) == 7
    assert "start" not in Path("docker.log").read_text()


@pytest.mark.parametrize(
    "topology, shape",
    [
        ("v6e:4x8", {"--accelerator-type=v6e-32", "--runtime-version=v2-alpha-tpuv6e"}),
        ("v5e:2x4", {"--accelerator-type=v5litepod-8", "--runtime-version=v2-alpha-tpuv5-lite"}),
        ("v5p:8x8x16", {"--type=v5p", "--topology=8x8x16", "--runtime-version=v2-alpha-tpuv5"}),
    ],
)
def test_a_dry_run_prints_the_request(launch, topology, shape):
    args = ("--zone=z", "--spot", "--create_flag=--network=my net", "--dry-run")
    reply = launch("tpu_vm.py", "rollout", *args, topology=topology)
    assert (reply.returncode, reply.stderr) == (0, "")
    assert {*shape, "create", "--spot", "--network=my net"} <= set(shlex.split(reply.stdout.split("\n")[0]))
