"""Every key of a run. Numbers are padded so that keys sort as they do."""

RUN = "run.json"
MODEL = "model"
TRAIN_TASKS = "tasks/train.jsonl"
EVAL_TASKS = "tasks/eval.jsonl"
TRAINERS = "trainers"
GROUPS = "groups"
LEDGER = "ledger"
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
TRAINER_STATUS = "status/trainer"
HOST_STATUS = "status/hosts"
EVALS = "evals"
LOCKSTEP_HOST = "lockstep"  # in lockstep a group is named by its number alone, whoever plays it


def model_file(name: str) -> str:
    return f"{MODEL}/{name}"


def trainer(epoch: int) -> str:
    return f"{TRAINERS}/{epoch:08d}"


def manifest(version: int) -> str:
    return f"weights/{version:08d}/manifest"


def chunk(version: int, epoch: int, index: int) -> str:
    return f"weights/{version:08d}/{epoch:08d}/{index:08d}"


def groups_of(version: int) -> str:
    return f"{GROUPS}/{version:08d}/"


def group(version: int, host: str, number: int) -> str:
    return f"{groups_of(version)}{host}-{number:08d}"


def ledger(step: int) -> str:
    return f"{LEDGER}/{step:08d}"


def evaluation(version: int) -> str:
    return f"{EVALS}/{version:08d}"


def metrics(step: int) -> str:
    return f"metrics/{step:08d}"


def host_status(name: str) -> str:
    return f"{HOST_STATUS}/{name}"
