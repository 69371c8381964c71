"""Every key of a run. Numbers are padded so that keys sort as they do."""

import re

RUN = "run.json"
MODEL = "model"
TRAIN_TASKS = "tasks/train.jsonl"
EVAL_TASKS = "tasks/eval.jsonl"
TRAINERS = "trainers"
WEIGHTS = "weights"
SNAPSHOTS = "snapshots"
REQUESTS = "requests"
PINS = "pins"
GROUPS = "groups"
LEDGER = "ledger"
METRICS = "metrics"
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
TRAINER_STATUS = "status/trainer"
HOST_STATUS = "status/hosts"
EXPORT_STATUS = "status/exports"
EVALS = "evals"
DAMAGED = "damaged"
LOCKSTEP_HOST = "lockstep"  # in lockstep a group is named by its number alone, whoever plays it


def numbered(folder: str, number: int) -> str:
    """Sorts before every key in the folder that starts with this number or a higher one."""
    return f"{folder}/{number:08d}"


def number_of(key: str) -> int | None:
    """The number that follows a key's first folder. None for a key that is not one of ours."""
    found = re.match(r"[a-z]+/([0-9]{8})([/-]|$)", key)
    return int(found[1]) if found else None


def model_file(name: str) -> str:
    return f"{MODEL}/{name}"


def trainer(epoch: int) -> str:
    return numbered(TRAINERS, epoch)


def manifest(version: int) -> str:
    return numbered("versions", version)


def weights(version: int, epoch: int, serial: int) -> str:
    return f"{numbered(WEIGHTS, version)}/{epoch:08d}-{serial:08d}"


def snapshot(version: int, epoch: int, serial: int) -> str:
    return f"{numbered(SNAPSHOTS, version)}-{epoch:08d}-{serial:08d}"


def request(broken: str) -> str:
    """Named after the folder of weights that failed, so that a thousand hosts make one request."""
    return f"{REQUESTS}/{broken.removeprefix(f'{WEIGHTS}/').replace('/', '-')}"


def pin(version: int) -> str:
    return numbered(PINS, version)


def claim(version: int, epoch: int, attempt: int) -> str:
    return f"{pin(version)}-{epoch:08d}-{attempt:08d}"


def group(version: int, host: str, number: int) -> str:
    return f"{numbered(GROUPS, version)}/{host}-{number:08d}"


def is_group(key: str) -> bool:
    return re.fullmatch(rf"{GROUPS}/[0-9]{{8}}/[\w-]+-[0-9]{{8,}}", key) is not None


def host_of(key: str) -> str:
    """Of a group."""
    return key.rpartition("/")[2].rpartition("-")[0]


def ledger(step: int) -> str:
    return numbered(LEDGER, step)


def checkpoint(step: int, epoch: int) -> str:
    return f"{numbered(CHECKPOINTS, step)}-{epoch:08d}"


def evaluation(version: int) -> str:
    return numbered(EVALS, version)


def metrics(step: int) -> str:
    return numbered(METRICS, step)


def host_status(name: str) -> str:
    return f"{HOST_STATUS}/{name}"
