"""The settings that every importer reads."""

import dataclasses
import shlex
from collections.abc import Sequence

from swe17_jax.curation.pipeline import OUT_HELP
from swe17_jax.grading.log_parsers import FORMATS
from swe17_jax.options import option

_MAX_ARGUMENT_CHARACTERS = 50_000


@dataclasses.dataclass(frozen=True)
class ImportConfig:
    """The flags of `swe17 tasks import`."""

    input: str = option(
        "",
        "A JSON, JSON Lines or Parquet file, gzipped or not; a Harbor task's folder, or a folder of them; or "
        "with --commits, a git repository.",
    )
    out: str = option("", OUT_HELP)
    ids: str = option(
        "",
        "Import only these, separated by commas: ids, patterns such as django__*, and ranges of the number "
        "that ends an id. 601-974 is MBPP's training split.",
    )
    image: str = option(
        "", "For repository tasks: another image. {id} stands for the task's id, in lower case."
    )
    workdir: str = option("", "For repository tasks: another folder of the image to work in.")
    command: str = option(
        "", "For repository tasks: another test command. {tests} stands for the task's test files."
    )
    report: str = option("", "The format of that command's output.", choices=("", *FORMATS))
    commits: str = option(
        "", "A range such as v1.0..HEAD. Each commit that changes code and tests is a task."
    )

    def command_for(self, tests: Sequence[str]) -> str:
        """The command that `--command` gives for these test files, or an empty string."""
        arguments = shlex.join(f"./{path}" if path.startswith("-") else path for path in tests)
        # With none named, the whole suite runs.
        return self.command.replace(
            "{tests}", arguments if len(arguments) <= _MAX_ARGUMENT_CHARACTERS else ""
        )

    def image_of(self, task_id: str) -> str:
        """The image that `--image` gives a task, or an empty string."""
        return self.image.replace("{id}", task_id.lower())
