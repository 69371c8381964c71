"""The teacher of a run that distils. The run keeps its own copy, so the original may move or change."""

from swe17_jax.config import RunConfig
from swe17_jax.errors import InputError, require
from swe17_jax.model.config import ModelConfig
from swe17_jax.model.hf import hub
from swe17_jax.model.transformer import compute_dtype
from swe17_jax.run.devices import mesh_for
from swe17_jax.run.footprint import Workload
from swe17_jax.store import layout
from swe17_jax.tokenizer.files import read_vocabulary


def teacher_objects(config: RunConfig, student: dict[str, bytes], context: int) -> dict[str, bytes]:
    """Checks that the teacher can score the student's tokens, and returns what a new run stores, by key.

    The trainer adds the weights when it first starts.
    """
    if not (name := config.loss.teacher):
        return {}
    try:
        files = hub.read_files(name)
    except InputError as error:
        raise InputError(f"--loss.teacher: {error}") from None
    ours, theirs = (set(read_vocabulary(each).get_vocab().items()) for each in (student, files))
    if differing := ours ^ theirs:
        token, number = min(differing, key=lambda pair: pair[1])
        raise InputError(
            f"--loss.teacher={name} has another vocabulary than the model: "
            f"only one of them has {token!r} as token {number}"
        )
    teacher = hub.config_of(files)
    check_teacher(config, hub.config_of(student).with_lora(config.lora), teacher, context)
    hub.fetch_params(name, teacher)  # so that missing weights are refused before the run exists
    return {layout.TEACHER_CONFIG: files["config.json"]}


def check_teacher(config: RunConfig, student: ModelConfig, teacher: ModelConfig, context: int) -> None:
    """Refuses a teacher that cannot read a whole context, or share a mesh with the student."""
    require(
        context <= teacher.max_positions,
        f"--loss.teacher={config.loss.teacher} takes {teacher.max_positions} tokens, "
        f"and the run's contexts have {context}",
    )
    workload = Workload(context, config.optimizer, compute_dtype(config.devices.dtype), teacher=teacher)
    mesh_for(student, config.devices, workload=workload)
