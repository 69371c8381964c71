#!/usr/bin/env python3
"""Runs the trainer, or rollout hosts, as JobSets on GKE. See launch/README.md."""

import argparse
import json
import re
import shutil
import string
import subprocess
import sys
from pathlib import Path

from job import INTERRUPTED, Job, make_parser, parse, positive, require

_ACCELERATORS = {
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
}
_OWN_POOL = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
_SIDECAR = {"gke-gcsfuse/volumes": "true", "gke-gcsfuse/cpu-limit": "0", "gke-gcsfuse/memory-limit": "0"}


def _literal(text: str) -> str:
    return text.replace("$", "$$")  # Kubernetes expands $(NAME) in args and env


def _volume(name: str, bucket: str) -> dict[str, object]:
    attributes = {"bucketName": bucket, "mountOptions": "implicit-dirs"}
    csi = {"driver": "gcsfuse.csi.storage.gke.io", "readOnly": True, "volumeAttributes": attributes}
    return {"name": name, "csi": csi}


def _jobset(name: str, args: argparse.Namespace, job: Job) -> str:
    chips = min(args.chips_per_node, job.chips)
    machines, rest = divmod(job.chips, chips)
    require(not rest, f"nodes of {chips} chips cannot make a slice of {job.topology}")
    require(chips == 4 or machines == 1, f"a slice of several nodes has 4 chips on each, not {chips}")
    require(machines > 1 or args.slices == 1, f"GKE cannot join slices of one node, such as {job.topology}")
    command = [args.role, *job.flags, *["--world.coordinator=auto"] * (machines > 1)]
    volumes = {f"gcs-{number}": bucket for number, bucket in enumerate(job.buckets)}
    values = {
        "name": name,
        "instance": job.name,
        # A slice of several nodes is a node pool. Slices of one node share theirs.
        "placement": _OWN_POOL if machines > 1 else {},
        "max_restarts": args.max_restarts,
        "slices": args.slices,
        "machines": machines,
        "interrupted": INTERRUPTED,
        "sidecar": _SIDECAR if volumes else {},
        "service_account": args.service_account,
        "grace_s": args.grace_s,
        "accelerator": _ACCELERATORS[job.generation],
        "topology": job.topology,
        "image": args.image,
        "args": [_literal(word) for word in command],
        "env": [{"name": key, "value": _literal(value)} for key, value in job.env.items()],
        "chips": chips,
        "mounts": [{"name": v, "mountPath": f"/gcs/{b}", "readOnly": True} for v, b in volumes.items()],
        "volumes": [_volume(volume, bucket) for volume, bucket in volumes.items()],
    }
    template = string.Template(Path(__file__).with_name("jobset.yaml").read_text("utf-8"))
    return template.substitute({key: json.dumps(value, ensure_ascii=False) for key, value in values.items()})


def main() -> None:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--hosts", type=positive, default=1, help="independent rollout hosts, a slice each (default: 1)")
    add("--chips_per_node", type=int, choices=(4, 8), default=4, help="8 for 2x4 on one machine (default: 4)")
    add("--service_account", default="swe17", help="the pods' own, which is created (default: swe17)")
    add("--context", help="kubectl's, to choose the cluster")
    add("--namespace")
    args, job = parse(parser)
    require(args.role == "rollout" or args.hosts == 1, "--hosts is for rollout; the trainer takes --slices")
    require(
        re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", args.service_account),
        f"--service_account is {args.service_account!r}, not the name of a Kubernetes service account",
    )

    # A JobSet for each host: GKE makes one world of a JobSet's slices, and they restart together.
    names = [job.name] if args.role == "train" else [f"{job.name}-{n}" for n in range(args.hosts)]
    account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": args.service_account}}
    manifest = "---\n".join([json.dumps(account) + "\n", *(_jobset(name, args, job) for name in names)])
    manifest = f"---\n{manifest}"  # kubectl reads a stream that begins with { as JSON
    if args.dry_run:
        print(manifest, end="")
        return
    require(shutil.which("kubectl"), "kubectl is not installed; --dry-run prints the manifest without it")
    where = [f"--{key}={value}" for key in ("context", "namespace") if (value := getattr(args, key))]
    sys.exit(subprocess.run(["kubectl", *where, "apply", "-f", "-"], input=manifest.encode()).returncode)


if __name__ == "__main__":
    main()
