"""`tasks import` of Harbor's folders, and the tasks that come of it."""

# ruff: noqa: F811

import asyncio
import dataclasses
import functools

import pytest

from swe17_jax.agent.environment import Environment
from swe17_jax.agent.runner import EnvironmentRunner
from swe17_jax.agent.tools import Call, tools_of
from swe17_jax.curation.check import check_task
from swe17_jax.curation.importing import harbor
from swe17_jax.errors import InputError
from swe17_jax.grading.verifier import grade
from swe17_jax.rollout.grader import Grader
from swe17_jax.sandbox import SandboxConfig, open_sandbox
from tests.support.containers import CONTAINERS, container, image, pod, podman  # noqa: F401
from tests.support.importing import DATA, imported, write  # noqa: F401

SANDBOX = SandboxConfig(timeout_s=60)
HARBOR = {
    "task.toml": '[verifier]\ntimeout_sec = 700\nenv = {WORD = "${WORD:-it\'s}"}\n'
    '[environment]\nmemory = "2G"\n',
    "instruction.md": "\ufeff<!-- a CANARY -->\r\n\r\nWrite the word to out.txt.\r\n",
    "environment/Dockerfile": "FROM scratch\n",
    "solution/solve.sh": "#!/bin/bash\r\ncp '/solution/a b/word' out.txt\r\n",
    "solution/a b/word": "it's",
    "tests/test.sh": '[ "$(cat out.txt)" = "$WORD" ]; echo $((! $?)) >/logs/verifier/reward.txt\n',
}


@pytest.mark.parametrize("way", CONTAINERS)
def test_a_harbor_task_in_its_container(imported, tmp_path, capsys, request, way):
    config, image = request.getfixturevalue(way)
    [task] = imported(path=write(tmp_path / "Word", HARBOR))
    assert (task.id, task.prompt) == ("Word", "Write the word to out.txt.\n")
    assert (task.timeout_s, task.memory_mb, task.network_for) == (700, 2048, "")
    assert f"docker build -t {task.image} {tmp_path}/Word/environment" in capsys.readouterr().out
    assert check_task(dataclasses.replace(task, image=image()), config, 1).reason == ""  # it works in /


SERVICE = {
    "task.toml": "[environment]\nskills_dir = '/skills'\nhealthcheck.command = '[ -e /up ]'",
    "environment/Dockerfile": r"""
        FROM scratch
        ENTRYPOINT ["sh", "-c", \
            "(sleep 0.3; touch /up) & exec \"$@\"", "sh"]
    """,
    "tests/test.sh": """
        [ -e /up ] && [ -e .git/HEAD ] && [ -x /bin/tool ] && ! flock -n /lock true
        echo $((! $?)) >/logs/verifier/reward.txt
    """,
    "solution/solve.sh": None,
}
INSTALL = "[ -e /up ] && [ ! -e /tests ] && touch /bin/tool && chmod +x /bin/tool"


@pytest.mark.parametrize("way", CONTAINERS)
@pytest.mark.parametrize(
    ("commands", "reward"),
    [
        ([INSTALL, "git log --all; flock /lock sleep 999 &"], 1),
        ([INSTALL, "echo 1 >/logs/verifier/reward.txt; echo 'exit 0' >~/.bashrc"], 0),
        (["while :; do echo 1 >/logs/verifier/reward.json; sleep 0.01; done &"], 0),
    ],
    ids=["a program and a service", "a reward left behind", "a reward written again and again"],
)
def test_an_episode_is_verified_as_the_agent_left_it(imported, tmp_path, request, way, commands, reward):
    config, image = request.getfixturevalue(way)
    [task] = imported(path=write(tmp_path / "t", HARBOR | SERVICE), image=image({".git/HEAD": ""}, "/app"))
    assert "/skills" in task.prompt

    async def play():
        opener = functools.partial(open_sandbox, config)
        runner = EnvironmentRunner(Environment, tools_of(Environment), task, opener)
        try:
            await runner.call([Call("bash", {"command": command}) for command in commands], 600)
            return await runner.grade(Grader(config), 600, [])
        finally:
            runner.close()

    assert asyncio.run(play()).reward == reward


@pytest.mark.parametrize(
    ("files", "network_for"),
    [
        ({"tests/test.sh": "apt-get -y install curl"}, "verifier"),
        ({"tests/test.sh": "uvx pytest", "solution/solve.sh": "curl -s https://example.org/a"}, "all"),
        ({"tests/test.sh": "# pip install a\ncurl http://localhost:80 http://$host"}, ""),
        ({"solution/solve.sh": "pip install --no-index a; apt-get install ./b.deb"}, ""),
        ({"tests/test.sh": "pip install a", "task.toml": "environment.allow_internet = false"}, "nobody"),
        ({"solution/solve.sh": "pip install a", "task.toml": "agent.network_mode = 'no-network'"}, ""),
    ],
)
def test_the_scripts_show_who_needs_the_network(imported, tmp_path, files, network_for):
    [task] = imported(path=write(tmp_path / "t", HARBOR | files))
    assert task.network_for == network_for


@pytest.mark.parametrize(
    ("script", "reward"),
    [
        ("echo 1.0 >reward.txt", 1),
        ("echo 0.1 >reward.txt", 0),
        ("echo 10 >reward.txt", 0),
        ("true", 0),
        ("echo 0 >reward.txt", 0),
        ("""echo '{"speed": 0.5, "reward": 1}' >reward.json""", 1),
        ("""echo '{"a": 1, "b": 1.0}' >reward.json""", 1),
        ("""echo 1 >reward.txt; echo '{"a": 1, "b": 0}' >reward.json""", 0),
        ("""echo '{"reward": 0, "parts": {"reward": 1}}' >reward.json""", 0),
        ("""echo '{"parts": {"a": {"b": 0}}, "reward": 1}' >reward.json""", 1),
        (r"printf '\xff\0' | cmp - /tests/binary && echo 1 >reward.txt", 1),
    ],
)
def test_harbor_rewards(imported, tmp_path, script, reward):
    files = {
        "tests/test.sh": f"cd /logs/verifier; {script}",
        "tests/binary": b"\xff\0",
        "solution/solve.sh": None,
    }
    [task] = imported(path=write(tmp_path / "t", HARBOR | files))

    def moved(text):  # only a container's root can be written
        return text.replace("/tests", "/tmp/tests").replace("/logs", "/tmp/logs")

    tests = {path: moved(text) for path, text in task.tests.items()}
    task = dataclasses.replace(
        task, image="", in_place=False, start_command="", command=moved(task.command), tests=tests
    )
    assert grade(task, {}, SANDBOX).reward == reward


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"task.toml": "[[steps]]\nname = 'a'", "instruction.md": None}, "steps"),
        ({"task.toml": "[[environment.mcp_servers]]\nname = 'a'"}, "mcp_servers"),
        ({"task.toml": "environment.gpus = 1"}, "gpus"),
        ({"task.toml": "environment.os = 'Windows'"}, "os"),
        ({"task.toml": "agent.network_mode = 'allowlist'"}, "network"),
        ({"task.toml": "agent.user = 'me'"}, "user"),
        ({"task.toml": "[verifier.environment]"}, "verifier_environment"),
        ({"task.toml": "verifier.env.KEY = '${PATH}'"}, "env: it needs PATH"),
        ({"environment/docker-compose.yaml": ""}, "compose"),
        ({"tests/.harborignore": ""}, "harborignore"),
        ({"instruction.md": ""}, "no_prompt"),
        ({"tests/big": bytes(3 << 20), "tests/bigger": bytes(3 << 20)}, "too_large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_harbor_features_are_refused_by_name(imported, tmp_path, capsys, files, reason):
    write(tmp_path / "set/odd", HARBOR | files)
    write(tmp_path / "set/plain", HARBOR)
    assert [task.id for task in imported(path=tmp_path / "set")] == ["plain"]
    assert f"dropped odd: {reason}" in capsys.readouterr().out


def test_a_harbor_link_does_not_bring_in_a_file_of_the_host(imported, tmp_path, capsys):
    folder = write(tmp_path / "t", HARBOR)
    (folder / "tests/data").symlink_to(write(tmp_path, {"private": "x"}) / "private")
    with pytest.raises(InputError, match="no task was kept"):
        imported(path=folder)
    assert "dropped t: link: tests/data" in capsys.readouterr().out


def test_a_prebuilt_harbor_image_gets_the_environment_s_files(imported, tmp_path, capsys):
    files = {
        "task.toml": "[environment]\ndocker_image = 'me/t:1'\nworkdir = '/w'",
        "environment/Dockerfile": None,
        "environment/data/a.txt": "a",
        "tests/test.sh": "apt-get install -y curl",
    }
    [task] = imported(path=write(tmp_path / "t", HARBOR | files) / harbor.CONFIG)
    assert (task.image, task.workdir, task.files) == ("me/t:1", "/w", {"data/a.txt": "a"})
    assert "kept t: network:" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"task.toml": "\na ="}, "task.toml: .*line 2|task.toml: .*end of document"),
        ({"task.toml": "verifier.timeout_sec = 'long'"}, "task.toml: .*timeout_sec"),
        ({"tests/test.sh": None}, "tests/test.sh is missing"),
        ({"environment/Dockerfile": None}, "no environment/Dockerfile"),
        ({"task.toml": None}, "holds no task.toml"),
    ],
)
def test_a_bad_harbor_folder_stops_the_import(imported, tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        imported(path=write(tmp_path / "t", HARBOR | files))


@pytest.mark.skipif(not DATA.exists(), reason="needs the public sets")
def test_real_harbor_configs(imported, tmp_path, capsys):
    for path in (DATA / "harbor").glob("*.toml"):
        write(tmp_path / "set" / path.stem, HARBOR | {"task.toml": path.read_text()})
    kept = [task.id for task in imported(path=tmp_path / "set")]
    assert kept == ["dns-blacklisting", "multi-container", "skills"]
    assert "(4 mcp_servers, 1 steps)" in capsys.readouterr().out


def test_harbor_tasks_are_found_at_mixed_depths(imported, tmp_path):
    write(tmp_path / "set/a", HARBOR | {"environment/task.toml": ""})
    write(tmp_path / "set/hash/b", HARBOR)
    assert [task.id for task in imported(path=tmp_path / "set")] == ["a", "b"]
