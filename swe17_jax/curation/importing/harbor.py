"""Harbor's task folders, the format of Terminal-Bench 2."""

import base64
import contextlib
import itertools
import math
import posixpath
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import msgspec

from swe17_jax.curation.importing import harbor_config
from swe17_jax.curation.importing.config import ImportConfig
from swe17_jax.curation.importing.rows import Row, Unsupported
from swe17_jax.errors import InputError, require

CONFIG = "task.toml"
MAX_FOLDER_MB = 4  # escaped as JSON, three such folders still fit a task file's line
MAX_FOLDER_FILES = 5_000

_UNPACK = ".harbor_tests.sh"
# reward.json comes first. In it, "reward" must be 1, or else every value. An inner object counts as 0.
_VERIFY = r"""rm -rf /logs/verifier && mkdir -p /logs/verifier && sleep 0.5 || exit
if compgen -G '/logs/verifier/reward.*'; then echo "A process of the agent's writes the reward."; exit 1; fi
/tests/test.sh
reward=$(cat /logs/verifier/reward.json 2>/dev/null || cat /logs/verifier/reward.txt)
reward=$(sed -E ':a; s/(.)\{[^{}]*\}/\10/; ta' <<<"${reward//[[:space:]]}")
grep -Eq '^1(\.0*)?$|[{,]"reward":1(\.0*)?[,}]|^\{("[^"]*":1(\.0*)?,?)+\}$' <<<"$reward"
"""
# Each line of these scripts is searched for a package manager, or for an address that is not this machine's.
_DOWNLOADS = re.compile(
    r"^(?!\s*#|.*(?:--no-index|--offline|\.(?:whl|deb)\b)).*?(?:"
    r"\b(?:apt(?:-get)?|pip3?|npm|conda)(?: -\S+)* (?:update|install)\b|\buvx |\buv (?:add|sync)\b"
    r"|\b(?:curl|wget|git clone) [^\n]{0,200}?https?://(?!localhost|127\.)\w)",
    re.MULTILINE,
)
# An entry point usually starts services and then runs its arguments. One that never does gets ten seconds.
# Tasks count on the seconds that Harbor takes before the agent begins, so this waits until the services rest.
_RUN_ENTRYPOINT = """{entrypoint} sh -c ': >/logs/.started; exec sleep infinity' >/dev/null 2>&1 &
for _ in {{1..100}}; do rm /logs/.started 2>/dev/null && break; sleep 0.1; done
is_starting() {{
    for file in /proc/[0-9]*/stat; do
        read -r pid _ state _ <$file && ((pid != $$ && pid != 1)) && [[ $state = [RD] ]] && return
    done 2>/dev/null
}}
for _ in {{1..30}}; do sleep 0.5; is_starting || break; done
"""
_AWAIT_HEALTH = """until bash -c {command} >/dev/null 2>&1; do
    ((SECONDS < {patience})) || {{ echo "its healthcheck fails" >&2; exit 1; }}
    sleep 0.5
done
"""


def folders(path: Path) -> list[Path]:
    """The task folders at or under a path. Harbor's own downloads are two levels down, under a hash."""
    path = path.resolve() if path.is_dir() else path.parent.resolve()
    found = {config.parent for above in ("", "*/", "*/*/") for config in path.glob(above + CONFIG)}
    require(
        found, f"{path} holds no {CONFIG}: give a Harbor task's folder, a folder of them, or a file of rows"
    )
    return sorted(folder for folder in found if found.isdisjoint(folder.parents))


def convert(folder: Path, config: ImportConfig) -> Row:
    """A Harbor task's folder as a task's row."""
    settings = harbor_config.parse(_text(folder, CONFIG))
    if features := [*settings.unsupported(), *_unsupported_files(folder)]:
        raise Unsupported("; ".join(features))
    prompt, script = _without_canary(_text(folder, "instruction.md")), _text(folder, "tests/test.sh")
    if not prompt.strip():
        raise Unsupported("no_prompt: instruction.md is blank")

    remarks = []
    has_dockerfile = (folder / "environment/Dockerfile").exists()
    image = config.image_of(folder.name) or settings.environment.docker_image
    if not image:
        require(has_dockerfile, "it has no environment/Dockerfile, and its task.toml no docker_image")
        image = "localhost/harbor-" + "-".join(re.findall("[a-z0-9]+", folder.name.lower()) or ["task"])
        remarks.append(
            f"build: first run {shlex.join(['docker', 'build', '-t', image, f'{folder}/environment'])}"
        )
    if skills := settings.environment.skills_dir:
        prompt = (
            f"{prompt.rstrip()}\n\nYour skills are the folders in {skills}. Each has a SKILL.md to read.\n"
        )

    solution = solve = ""
    if (folder / "solution/solve.sh").exists():
        variables = harbor_config.exports({"DEBIAN_FRONTEND": "noninteractive", **settings.solution.env})
        solution = f"{_unpack(folder, 'solution')}{variables}/solution/solve.sh\n"
        solve = _text(folder, "solution/solve.sh")
    network_for = _network_for(settings, solve, "" if config.command else script)
    if network_for in ("verifier", "all"):
        remarks.append(f"network: its scripts download, so it needs --sandbox.network={network_for}")
    run = config.command.replace("{tests}", "/tests") or _VERIFY
    return {
        "prompt": prompt,
        "image": image,
        "workdir": config.workdir or settings.environment.workdir,  # with none, the image's own
        "in_place": True,
        "network_for": network_for,
        "start_command": _start(settings, _text(folder, "environment/Dockerfile") if has_dockerfile else ""),
        "files": {} if has_dockerfile else _uploads(folder),
        "solution_command": solution,
        "tests": {_UNPACK: _unpack(folder, "tests")},
        "command": f"source ./{_UNPACK}; rm {_UNPACK}\n{harbor_config.exports(settings.verifier.env)}{run}",
        "report": config.report,
        "timeout_s": max(settings.verifier.timeout_sec, settings.agent.timeout_sec),
        "memory_mb": settings.memory_mb(),
        "remark": "; ".join(remarks),
    }


def _network_for(settings: harbor_config.Config, solve: str, test: str) -> str:
    """Harbor allows the network unless a task forbids it, so only the scripts show who needs it."""
    agent, verifier = map(settings.allows_network, (settings.agent, settings.verifier))
    if not (agent or verifier):
        return "nobody"
    if agent and _DOWNLOADS.search(solve):
        return "all"
    return "verifier" if verifier and _DOWNLOADS.search(test) else ""


def _start(settings: harbor_config.Config, dockerfile: str) -> str:
    """A script for what Harbor does before the agent begins."""
    script = "mkdir -p /logs/agent /logs/verifier /logs/artifacts\n"
    entrypoints = re.findall(r"(?im)^[ \t]*ENTRYPOINT[ \t]+(.+)", dockerfile.replace("\\\n", ""))
    if entrypoints:
        try:
            argv = msgspec.json.decode(entrypoints[-1], type=list[str])
        except msgspec.DecodeError:  # Docker then gives it to a shell
            argv = ["/bin/sh", "-c", entrypoints[-1]]
        script += _RUN_ENTRYPOINT.format(entrypoint=shlex.join(argv))
    if check := settings.environment.healthcheck:
        patience = math.ceil(min(check.start_period_sec + check.retries * check.interval_sec, 500))
        script += _AWAIT_HEALTH.format(command=shlex.quote(check.command), patience=f"{patience} + 10")
    return script


def _unsupported_files(folder: Path) -> Iterator[str]:
    if any(folder.glob("environment/*compose.y*ml")):
        yield "compose: it has a compose file, for several containers"
    if any(any(folder.glob(f"{name}/**/.harborignore")) for name in ("tests", "solution")):
        yield "harborignore: it filters its files"


def _without_canary(instruction: str) -> str:
    """Leading comments that mark a benchmark's text are not for the agent."""
    lines = instruction.split("\n")
    return "\n".join(itertools.dropwhile(_is_canary, lines)).lstrip("\n")


def _is_canary(line: str) -> bool:
    return line.strip().startswith(("#", "<!--")) and "canary" in line.lower()


def _uploads(folder: Path) -> dict[str, str]:
    """With no Dockerfile in it, environment/ is copied to the working folder."""
    files = {}
    for path, data in _tree(folder, "environment"):
        try:
            files[path] = data.decode()
        except UnicodeDecodeError:
            raise Unsupported(f"binary_file: environment/{path} is not text") from None
    return files


def _unpack(folder: Path, name: str) -> str:
    """A script that copies one of the task's folders to the container's root, as Harbor does."""
    lines = [f"rm -rf /{name}"]
    for path, data in _tree(folder, name):
        target = f"/{name}/{path}"
        if path.endswith(".sh"):
            data = data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
        write = f"base64 -d <<<{shlex.quote(base64.b64encode(data).decode())}"
        with contextlib.suppress(UnicodeDecodeError):
            write = write if b"\0" in data else f"printf %s {shlex.quote(data.decode())}"
        lines.append(f"mkdir -p {shlex.quote(posixpath.dirname(target))} && {write} >{shlex.quote(target)}")
    return "\n".join([*lines, f"chmod -R +x /{name}", ""])


def _tree(folder: Path, name: str) -> Iterator[tuple[str, bytes]]:
    size, found = 0, []
    for path in (folder / name).rglob("*"):
        if path.is_symlink() or not path.is_dir():
            relative = path.relative_to(folder / name).as_posix()
            found.append((relative, _bytes(folder, f"{name}/{relative}")))
            size += len(found[-1][1])
            if size > MAX_FOLDER_MB << 20 or len(found) > MAX_FOLDER_FILES:
                raise Unsupported(
                    f"too_large: {name}/ is over {MAX_FOLDER_MB} MB or {MAX_FOLDER_FILES:,} files"
                )
    yield from sorted(found)


def _text(folder: Path, name: str) -> str:
    try:
        return _bytes(folder, name).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8") from None


def _bytes(folder: Path, name: str) -> bytes:
    path = folder / name
    require(path.exists(), f"{name} is missing")
    if not (path.is_file() and path.resolve().is_relative_to(folder.resolve())):
        raise Unsupported(f"link: {name} is not a file inside the task's folder")
    if path.stat().st_size > MAX_FOLDER_MB << 20:
        raise Unsupported(f"too_large: {name} is over {MAX_FOLDER_MB} MB")
    return path.read_bytes()
