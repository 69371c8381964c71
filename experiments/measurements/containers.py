"""What a container costs, and whether any outlives its host.

python -m experiments.measurements.containers experiments/results/containers.json

It uses Podman, with an image made from this machine's programs. Each host is killed with SIGKILL at a random
moment: while its container starts, runs a command that floods its output, or idles beside a service.
"""

import json
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

from swe17_jax.progress import bar
from swe17_jax.records import Task
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.sandbox.workspace import at_start
from tests.support import images

COMMANDS, KILLS = 200, 50
HOST = """
import sys, time
from swe17_jax.records import Task
from swe17_jax.sandbox import SandboxConfig, open_sandbox
print(flush=True)
sandbox = open_sandbox(SandboxConfig(container=sys.argv[1]), Task("t", "", {}, {}, image=sys.argv[2]))
sandbox.run(["sh", "-c", sys.argv[3]])
time.sleep(999)
"""


def main(out: str) -> None:
    podman, failure = images.store()
    assert not failure, failure
    image, rng, times = images.build(podman), random.Random(0), []

    def containers() -> int:
        return len(subprocess.check_output([podman, "ps", "--all", "--quiet"]).split())

    began = time.perf_counter()
    with at_start(SandboxConfig(container=podman), Task("t", "", {}, {}, image=image)) as sandbox:
        start_s = time.perf_counter() - began
        for _ in range(COMMANDS):
            began = time.perf_counter()
            assert sandbox.run(["bash", "-c", "echo hi"]).stdout == "hi\n"
            times.append(1000 * (time.perf_counter() - began))

    had_one = 0
    for _ in bar("Killing hosts", KILLS, iterable=range(KILLS)):
        argv = [sys.executable, "-c", HOST, podman, image, rng.choice(["yes", "sleep 999", "sleep 999 &"])]
        with subprocess.Popen(argv, stdout=subprocess.PIPE) as host:
            host.stdout.readline()
            time.sleep(rng.random())
            had_one += bool(containers())
            host.kill()
    time.sleep(5)
    result = {
        "start_s": round(start_s, 2),
        "command_ms": {"median": round(statistics.median(times), 1), "most": round(max(times), 1)},
        "kills": KILLS,
        "kills_while_a_container_existed": had_one,
        "containers_left": containers(),
    }
    Path(out).write_text(json.dumps(result, indent=1) + "\n")
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
