"""Runs `tasks import` on rows and folders that a test writes."""

import json
from pathlib import Path

import pytest

from swe17_jax.curation.importing import ImportConfig, import_tasks
from swe17_jax.tasks.files import load_tasks

DATA = Path(__file__).parents[3] / "shared/data"


@pytest.fixture
def imported(tmp_path):
    def run(*rows, path=tmp_path / "in", **flags):
        if rows:
            path.write_text(json.dumps(rows))
        import_tasks(ImportConfig(str(path), f"{tmp_path}/out.jsonl", **flags))
        return load_tasks(tmp_path / "out.jsonl")

    return run


def write(folder, files):
    for name, text in files.items():
        if text is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder
