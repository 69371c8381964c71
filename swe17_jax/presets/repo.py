"""The repo preset: SmolLM2 fixes bugs that are planted in short functions of real packages.

The packages are fetched at first use. Their source archives are unpacked and never built, so their code runs
only in the sandbox.
"""

import dataclasses
import os
import tempfile
from pathlib import Path

import unearth
import xxhash

from swe17_jax.caches import cache_folder
from swe17_jax.curation.synth import SynthConfig, plant_in_repo
from swe17_jax.errors import InputError, SandboxError, require
from swe17_jax.progress import say
from swe17_jax.records import Task
from swe17_jax.run.preset_type import Preset
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.store.outputs import write_whole
from swe17_jax.tasks.files import dump_tasks, load_tasks

# A small model can undo a wrong token in a short function. It cannot bring back code that is gone.
DIFFICULTY = SynthConfig(
    show_tests=True,
    name_function=True,
    max_function_chars=170,
    operators="arithmetic,bound,comparison,constant,logic,opposite,order,variable",
)
_TIMEOUT_S = 30.0  # for suites of a second or two, on cores that also train and sample


@dataclasses.dataclass(frozen=True)
class Package:
    """A pinned release of a package, and which of its files to plant bugs in."""

    name: str
    version: str
    sha256: str  # of its source archive
    count: int  # of tasks
    # Every grade runs the tests, so slow ones are left out, with the code that only they cover.
    source_files: str = ""
    test_files: str = ""


def _boltons(pattern: str) -> str:
    modules = ("cacheutils", "dictutils", "listutils", "mathutils", "queueutils", "setutils", "statsutils")
    return ",".join(map(pattern.format, modules))


TRAINING = (
    Package("addict", "2.4.0", "b3b2210e0e067a281f5646c8c5db92e99b7231ea8b0eb5f74dbdf9e259d4e494", 15),
    Package(
        *("boltons", "26.2.0", "d39cfd15c1a1c3bd4d705c82252fa9edb8e4f5e8cc039f8e39afac7b1b47e92c", 90),
        source_files=_boltons("boltons/{}.py"),
        test_files=_boltons("tests/test_{}.py"),
    ),
    Package(
        *("cachetools", "8.0.5", "cc2dbc2ee6c37e275b479eb2d3600582ac084a2018c19d2365be32f039264300", 60),
        source_files="*/__init__.py,*/keys.py",
        test_files="*_cache.py,*_fifo.py,*_keys.py,*_lfu.py,*lru.py,*_rr.py,*_ttl.py",
    ),
    Package("dotmap", "1.3.30", "5821a7933f075fb47563417c0e92e0b7c031158b4c9a6a7e56163479b658b368", 30),
    Package("ordered-set", "4.1.0", "694a8e44c87657c59292ede72891eb91d34131f6531463aab3009191c77364a8", 15),
    Package("parsy", "2.2", "e943147644a8cf0d82d1bcb5c5867dd517495254cea3e3eb058b1e421cb7561f", 40),
    Package(
        *("toolz", "1.2.0", "9667a038e9d6ecba37995e26cb2f59ec6420b6ad8dd9677de59db9b956b08490", 110),
        source_files="toolz/*toolz.py,toolz/recipes.py",
        test_files="*/test_*toolz.py,*/test_recipes.py",
    ),
    Package("voluptuous", "0.16.0", "006535e22fed944aec17bef6e8725472476194743c87bd233e912eb463f8ff05", 40),
)
HELD_OUT = (
    Package("funcy", "2.1", "8979feb3de7120afd1d00e5a8eae810c1942e4bfbc91697151e9ee1e49f79284", 45),
    Package("munch", "4.0.0", "542cb151461263216a4e37c3fd9afc425feeaf38aaa3025cd2a981fadb422235", 20),
    Package(
        *("pyrsistent", "0.20.0", "4c48f78f62ab596c679086084d0dd13254ae4f3d6c72a83ffdf5ebdef8f265a4", 50),
        source_files="*/_pbag.py,*/_pdeque.py,*/_plist.py,*/_pset.py",
        test_files="*/bag_test.py,*/deque_test.py,*/list_test.py,*/set_test.py",
    ),
    Package("tinydb", "4.9.0", "6928b1fa785186bda7952a0ba05aaeedc883ede565ca9c7d608de44e5e75de70", 45),
)


def fetch(package: Package, folder: Path) -> None:
    """Unpacks its source there, if the archive has the pinned hash. PIP_INDEX_URL may name a mirror."""
    index = os.environ.get("PIP_INDEX_URL")
    finder = unearth.PackageFinder(index_urls=[index] if index else [], no_binary=[package.name])
    pinned, hashes = f"{package.name}=={package.version}", {"sha256": [package.sha256]}
    try:
        found = finder.find_best_match(pinned, hashes=hashes).best
        require(found, "the package index is out of reach, or has no archive of it with the pinned hash")
        assert found
        finder.download_and_unpack(found.link, folder, hashes=hashes)
    except Exception as error:  # unearth raises its own, its HTTP library's and the system's
        raise InputError(f"cannot fetch {pinned}: {error}") from None


def tasks_of(package: Package, sandbox: SandboxConfig) -> list[Task]:
    """One package's tasks. They are made once and kept in the cache, and interrupted work resumes."""
    choices = {name: getattr(package, name) for name in ("count", "source_files", "test_files")}
    config = dataclasses.replace(DIFFICULTY, **choices)
    digest = xxhash.xxh3_64_hexdigest(repr((package, config.operators, config.max_function_chars)).encode())
    out = cache_folder() / "packages" / f"{package.name}-{package.version}-{digest}.jsonl"
    if not out.exists():
        say(f"Planting {package.count} bugs in {package.name} {package.version}")
        with tempfile.TemporaryDirectory() as scratch:
            fetch(package, root := Path(scratch, package.name))
            config = dataclasses.replace(config, repo=str(root), out=str(out), sandbox=sandbox)
            verdicts, journal = plant_in_repo(config)
        if errors := [verdict.reason for verdict in verdicts if verdict.error]:
            raise SandboxError(f"cannot plant bugs in {package.name}: {errors[0]}")
        tasks = [dataclasses.replace(v.task, timeout_s=_TIMEOUT_S) for v in verdicts if v.task]
        write_whole(str(out), dump_tasks(tasks))
        journal.remove()
    return load_tasks(out)


def package_tasks(packages: tuple[Package, ...], sandbox: SandboxConfig) -> list[Task]:
    """The tasks of several packages."""
    return [task for package in packages for task in tasks_of(package, sandbox)]


PRESET = Preset(
    settings={
        "steps": 16,
        "warm_start.tasks": 40,
        "train.checkpoint_every": 5,
        "rollout.group_size": 4,
        "rollout.eval_every": 0,
        "rollout.eval_samples": 2,
        "engine.slots": 32,
        "length.penalty": "alternating",
        "length.kept_reward": 0.8,
        "length.second_cost": 0.0,  # on two cores, that time is mostly the wait for one
        "agent.tools": "functions",
        "agent.system": "You fix bugs.",
        "agent.max_turns": 6,
        "agent.context": 672,
        "agent.max_tokens": 80,
        "agent.observation_tokens": 80,
        "agent.summary_tokens": 32,
    },
    training_tasks=lambda sandbox: package_tasks(TRAINING, sandbox),
    held_out_tasks=lambda sandbox: package_tasks(HELD_OUT, sandbox),
)
