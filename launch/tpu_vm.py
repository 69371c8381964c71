#!/usr/bin/env python3
"""Runs the trainer, or one rollout host, on TPU VMs, replacing them if preempted. See launch/README.md."""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from job import INTERRUPTED, Job, make_parser, parse, require

_RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5e": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
_LOST = ("SUSPENDED", "PREEMPTED", "TERMINATED")  # these never come back
_UNKNOWN = "unknown, since gcloud failed"


def say(message: str) -> None:
    print(f"tpu_vm.py: {message}", file=sys.stderr, flush=True)


class Slices:
    """A queued resource, and the gcloud commands for it."""

    def __init__(self, args: argparse.Namespace, job: Job) -> None:
        self._name, self._poll_s = job.name, args.poll_s
        self._where = [f"--zone={args.zone}", *[f"--project={args.project}"] * bool(args.project), "--quiet"]
        several = args.slices > 1
        self._nodes = [f"{job.name}-{n}" for n in range(args.slices)] if several else [job.name]
        nodes = [f"--node-count={args.slices}", f"--node-prefix={job.name}"]
        shape = [f"--accelerator-type={job.generation.replace('v5e', 'v5litepod')}-{job.chips}"]
        if job.generation in ("v4", "v5p"):  # a count of chips does not fix these shapes
            shape = [f"--type={job.generation}", f"--topology={job.topology}"]
        request = [*(nodes if several else [f"--node-id={job.name}"]), *shape, *["--spot"] * args.spot]
        request += [f"--runtime-version={_RUNTIMES[job.generation]}", *args.create_flag]
        self.create = self._gcloud("queued-resources", "create", job.name, *request)
        self.delete = self._gcloud("queued-resources", "delete", job.name, "--force")

        container = [
            *("--privileged", "--network=host", "--ulimit=memlock=-1", f"--stop-timeout={args.grace_s}"),
            *(f"--volume=/gcs/{bucket}:/gcs/{bucket}:ro" for bucket in job.buckets),
            *(f"--env={name}={value}" for name, value in job.env.items()),
            *(args.image, args.role, *job.flags, "--world.coordinator=auto"),
        ]
        # Apart, so that no worker waits to be joined by one that could not get ready.
        self.prepare = self._ssh(args.ssh_flag, "prepare", args.image, " ".join(job.buckets), *container)
        self.run = self._ssh(args.ssh_flag, "run")

    def _gcloud(self, *words: str) -> list[str]:
        return ["gcloud", "compute", "tpus", *words, *self._where]

    def _ssh(self, flags: list[str], *words: str) -> list[list[str]]:
        script = Path(__file__).with_name("worker.sh").read_text("utf-8")
        command = shlex.join(["sudo", "bash", "-c", script, "worker.sh", *words])
        options = ["--worker=all", "--ssh-flag=-oServerAliveInterval=30", *flags, f"--command={command}"]
        return [self._gcloud("tpu-vm", "ssh", node, *options) for node in self._nodes]

    def _list(self, kind: str) -> dict[str, Any]:
        # Not `describe`, whose status is the same for a resource that is gone and a network that is down.
        listing = subprocess.check_output(self._gcloud(kind, "list", "--format=json"))
        return {item["name"].rpartition("/")[2]: item for item in json.loads(listing)}

    def state(self) -> str:
        """READY, ABSENT, or what stands in the way."""
        try:
            request = self._list("queued-resources").get(self._name)
            if not request or request["state"]["state"] != "ACTIVE":
                if request and (cause := request["state"].get("failedData")):
                    say(json.dumps(cause))
                return request["state"]["state"] if request else "ABSENT"
            listed = self._list("tpu-vm")
        except subprocess.CalledProcessError:
            return _UNKNOWN
        # The request stays ACTIVE through maintenance, and for a while after a preemption.
        nodes = [listed.get(name, {}) for name in self._nodes]
        states = [node.get("state", "waiting for a node") for node in nodes]
        states += ["under maintenance" for node in nodes if node.get("health") == "UNHEALTHY_MAINTENANCE"]
        return min(states, key=lambda state: (state not in _LOST, state == "READY"))

    def on_all(self, commands: list[list[str]]) -> int:
        """The first status that is not 0. It gives up on lost machines, where ssh would retry for long."""
        running = [subprocess.Popen(c, stdin=subprocess.DEVNULL, start_new_session=True) for c in commands]
        try:
            while None in (statuses := [process.poll() for process in running]) and not any(statuses):
                try:
                    running[statuses.index(None)].wait(self._poll_s)
                except subprocess.TimeoutExpired:
                    if self.state() not in ("READY", _UNKNOWN):
                        return INTERRUPTED[0]
            return next(filter(None, statuses), 0)
        finally:
            for process in running:
                if process.poll() is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGTERM)  # the containers go on
                    process.wait()


def supervise(slices: Slices, max_restarts: int, poll_s: float) -> bool:
    """Whether the role finished."""
    failures, said = 0, ""
    state = slices.state()
    require(state != _UNKNOWN, "gcloud cannot list queued resources; check the login, --project and --zone")
    while failures <= max_restarts:
        if state != said:
            say(f"the TPUs are {(said := state)}")
        status = 0
        if state == "ABSENT":
            status = subprocess.call(slices.create)
        elif state in (*_LOST, "FAILED"):
            status = subprocess.call(slices.delete) or int(state == "FAILED")
        elif state == "READY" and not (status := slices.on_all(slices.prepare) or slices.on_all(slices.run)):
            return True
        time.sleep(poll_s)  # which also lets a preemption show
        before, state = state, slices.state()
        preempted = before == "READY" and (status in INTERRUPTED or state != "READY")
        if status and not preempted:
            failures += 1
            say(f"failure {failures}, with status {status}; --max_restarts is {max_restarts}")
    return False


def main() -> None:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--zone", required=True)
    add("--project", help="(default: gcloud's)")
    add("--spot", action="store_true", help="ask for Spot VMs")
    add("--keep", action="store_true", help="do not delete the TPUs when the role has finished or failed")
    add("--create_flag", action="append", default=[], help="for `queued-resources create`; may be repeated")
    add("--ssh_flag", action="append", default=[], help="for `tpu-vm ssh`; may be repeated")
    add("--poll_s", type=float, default=60, help="between looks at the TPUs' state (default: 60)")
    args, job = parse(parser)
    require(0 < args.poll_s <= 3600, "--poll_s must be above 0, and at most 3600")
    slices = Slices(args, job)
    if args.dry_run:
        for command in (slices.create, *slices.prepare, *slices.run, *[slices.delete] * (not args.keep)):
            print(shlex.join(command))
        return

    require(shutil.which("gcloud"), "gcloud is not installed; --dry-run prints the commands without it")
    billed = f"any TPUs are still there, and billed; to delete them: {shlex.join(slices.delete)}"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        finished = supervise(slices, args.max_restarts, args.poll_s)
        say("finished" if finished else "giving up; the cause is above")
        if args.keep or (slices.state() != "ABSENT" and subprocess.call(slices.delete)):
            say(billed)
    except KeyboardInterrupt:
        say(f"interrupted. The role goes on unwatched, and {billed}")
        sys.exit(130)
    sys.exit(0 if finished else 1)


if __name__ == "__main__":
    main()
