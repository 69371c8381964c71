import functools
import json
import math
import re
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from kubeflow_trainer_api.models import JobsetV1alpha2JobSet

from swe17_jax.commands.flags import parse
from swe17_jax.commands.preflight import PreflightConfig
from swe17_jax.commands.rollout import HostConfig
from swe17_jax.config import RunConfig

FLAG_FILES = {file.name: file for file in sorted(Path(__file__).parents[2].glob("launch/*.flags"))}
FILES = ("--", "--model=gs://models/big", "--tasks=gs://data/t.jsonl", "--eval_tasks=gs://data/e.jsonl")


@pytest.fixture
def render(launch):
    def run(role, *args, **options):
        reply = launch("gke.py", role, "--dry-run", *args, **options)
        assert reply.returncode == 0, reply.stderr
        return list(yaml.safe_load_all(reply.stdout))

    return run


def job_of(jobset):
    (replicated,) = jobset["spec"]["replicatedJobs"]
    return replicated["template"]["spec"]


def pod_of(jobset):
    return job_of(jobset)["template"]["spec"]


def args_of(jobset):
    """As the container gets them: Kubernetes expands $(NAME), and takes $$ for $."""
    expand = functools.partial(re.sub, r"\$(\$|\(\w+\))", lambda m: "$" if m[1] == "$" else "EXPANDED")
    return [expand(word) for word in pod_of(jobset)["containers"][0]["args"]]


def validate(jobset):
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": jobset["metadata"], "spec": job_of(jobset)}
    kubernetes_validate.validate(job, "1.31", strict=True)
    # Kubeflow generates these models from JobSet's OpenAPI schema. They drop the fields that it lacks.
    outer = json.loads(json.dumps(jobset))
    outer["spec"]["replicatedJobs"][0]["template"] = {}
    assert JobsetV1alpha2JobSet.from_dict(outer).to_dict() == outer


@pytest.mark.parametrize(
    "role, topology, args", [("train", "v5p:8x8x16", ("--slices=2", *FILES)), ("rollout", "v6e:2x2", ())]
)
def test_manifests_fit_the_schemas(render, role, topology, args):
    account, jobset = render(role, *args, topology=topology)
    kubernetes_validate.validate(account, "1.31", strict=True)
    validate(jobset)
    assert pod_of(jobset)["serviceAccountName"] == account["metadata"]["name"]


@pytest.mark.parametrize(
    "right, wrong",
    [
        ('"maxRestarts"', '"maxRestart"'),
        ('"onJobFailureReasons"', '"onFailureReasons"'),
        ('"replicas": 1', '"replicas": "1"'),
        ('"privileged"', '"priviledged"'),
        ('"status": "True"', '"status": true'),
    ],
)
def test_the_schemas_reject_a_wrong_field(render, right, wrong):
    text = json.dumps(render("train")[1])
    spoiled = json.loads(text.replace(right, wrong))
    with pytest.raises((AssertionError, ValueError, kubernetes_validate.ValidationError)):
        validate(spoiled)


@pytest.mark.parametrize(
    "topology, args, accelerator, nodes, chips",
    [
        ("v6e:4x8", (), "tpu-v6e-slice", 8, 4),
        ("v6e:2x4", (), "tpu-v6e-slice", 2, 4),
        ("v6e:2x4", ("--chips_per_node=8",), "tpu-v6e-slice", 1, 8),
        ("v5e:1x1", (), "tpu-v5-lite-podslice", 1, 1),
        ("v5p:8x8x16", (), "tpu-v5p-slice", 256, 4),
    ],
)
def test_a_slice_gets_a_pod_for_each_node(render, topology, args, accelerator, nodes, chips):
    _, jobset = render("rollout", *args, topology=topology)
    assert job_of(jobset)["parallelism"] == job_of(jobset)["completions"] == nodes
    assert pod_of(jobset)["containers"][0]["resources"]["limits"] == {"google.com/tpu": chips}
    assert list(pod_of(jobset)["nodeSelector"].values()) == [accelerator, topology[4:]]
    assert bool(jobset["metadata"]["annotations"]) == (nodes > 1)
    assert ("--world.coordinator=auto" in args_of(jobset)) == (nodes > 1)


def test_the_trainers_slices_share_a_jobset_and_hosts_do_not(render):
    def shape(jobsets):
        return {each["metadata"]["name"]: each["spec"]["replicatedJobs"][0]["replicas"] for each in jobsets}

    assert shape(render("train", "--slices=3")[1:]) == {"my-model": 3}
    assert shape(render("rollout", "--hosts=2", "--name=eu")[1:]) == {"eu-0": 1, "eu-1": 1}


def test_only_preemptions_restart_for_free(render):
    """Follows the Job's rules, and then the JobSet's, as their controllers do."""
    _, jobset = render("train", "--max_restarts=2")
    job, policy = job_of(jobset), jobset["spec"]["failurePolicy"]

    def action(status, condition=None):
        reason = "BackoffLimitExceeded"
        for rule in job["podFailurePolicy"]["rules"]:
            conditions = [each["type"] for each in rule.get("onPodConditions", ())]
            if condition in conditions or status in rule.get("onExitCodes", {}).get("values", ()):
                reason = {"FailJob": "PodFailurePolicy"}[rule["action"]]
        actions = [rule["action"] for rule in policy["rules"] if reason in rule["onJobFailureReasons"]]
        return [*actions, "RestartJobSet"][0]

    assert (job["backoffLimit"], policy["maxRestarts"]) == (0, 2)
    assert {action(130), action(143), action(137, "DisruptionTarget")} == {
        "RestartJobSetAndIgnoreMaxRestarts"
    }
    assert {action(1), action(134), action(137)} == {"RestartJobSet"}


def test_files_in_buckets_are_mounted_where_the_flags_say(render):
    _, jobset = render("train", *FILES, lines="--model=Qwen/Qwen3-8B")
    config, pod = parse("", args_of(jobset)[1:], RunConfig()), pod_of(jobset)
    buckets = {volume["name"]: volume["csi"]["volumeAttributes"]["bucketName"] for volume in pod["volumes"]}
    mounted = {mount["mountPath"]: buckets[mount["name"]] for mount in pod["containers"][0]["volumeMounts"]}
    assert mounted == {"/gcs/data": "data", "/gcs/models": "models"}
    assert (config.model, config.tasks) == ("/gcs/models/big", "/gcs/data/t.jsonl")
    assert config.run_dir == "gs://runs/one"
    assert job_of(jobset)["template"]["metadata"]["annotations"]["gke-gcsfuse/volumes"] == "true"


@pytest.mark.parametrize(
    "name", [name for name, file in FLAG_FILES.items() if "# topology:" in file.read_text()]
)
def test_our_flag_files_reach_the_role_and_the_preflight_unchanged(render, name):
    file = FLAG_FILES[name]
    role, base = ("rollout", HostConfig()) if file.stem.endswith("_rollout") else ("train", RunConfig())
    _, jobset = render(role, flagfile=file)
    command, *flags = args_of(jobset)
    direct = [f"--flagfile={file}", "--run_dir=gs://runs/one", "--world.coordinator=auto"]
    assert (command, parse("", flags, base)) == (role, parse("", direct, base))
    assert parse("", flags, PreflightConfig()).devices == parse("", direct, base).devices
    chips = math.prod(map(int, file.read_text().split("\n")[0].split(":")[2].split("x")))
    assert job_of(jobset)["completions"] * 4 == chips


def test_values_stay_text(render):
    odd = "a: b #c \"d\" 'e' \\n $(HOME) $$ ${name} é😀"
    args = ("--name=no", "--service_account=123", "--env=A=007", "--cache=gs://c-1/x", "--", f"--model={odd}")
    _, jobset = render("train", *args, lines="# a comment\r\n\r\n  --steps=7 \r\n// another\r\n")
    config = parse("", args_of(jobset)[1:], RunConfig())
    assert (config.model, config.steps) == (odd, 7)
    assert (jobset["metadata"]["name"], pod_of(jobset)["serviceAccountName"]) == ("no", "123")
    env = {each["name"]: each["value"] for each in pod_of(jobset)["containers"][0]["env"]}
    assert env == {"JAX_PLATFORMS": "tpu,cpu", "JAX_COMPILATION_CACHE_DIR": "gs://c-1/x", "A": "007"}


def test_kubectl_gets_what_a_dry_run_prints(launch, program):
    program("kubectl", 'echo "$@"; cat; exit 3')
    reply = launch("gke.py", "train", "--context=eu", "--namespace=rl")
    manifest = launch("gke.py", "train", "--dry-run").stdout
    assert (reply.returncode, reply.stdout) == (3, f"--context=eu --namespace=rl apply -f -\n{manifest}")


@pytest.mark.parametrize(
    "role, args, options, cause",
    [
        ("train", (), {"topology": "v5p:4x4"}, "must begin with '# topology"),
        ("train", (), {"topology": "v6e:0x4"}, "must begin with '# topology"),
        ("train", (), {"topology": "v6e:3x3"}, "cannot make a slice of 3x3"),
        ("train", (), {"flagfile": "missing.flags"}, "cannot read missing.flags"),
        ("train", ("--run_dir=runs/one",), {}, "not gs://bucket/prefix"),
        ("train", ("--image=",), {}, "not an image's name"),
        ("train", ("--name=My_Run",), {}, "give another --name"),
        ("train", ("--slices=0",), {}, "above 0"),
        ("train", ("--slices=2",), {"topology": "v6e:2x2"}, "cannot join slices of one node"),
        ("train", ("--chips_per_node=8",), {}, "4 chips on each"),
        ("train", ("--hosts=2",), {}, "--hosts is for rollout"),
        ("train", ("--env=A",), {}, "not NAME=VALUE"),
        ("train", ("--service_account=a@b.com",), {}, "Kubernetes service account"),
        ("train", ("--steps=3",), {}, "go after --"),
        ("train", ("--", "--steps", "3"), {}, "--name=value"),
        ("train", ("--", "--tasks=tasks.jsonl"), {}, "copy it to gs://"),
        ("train", ("--", "--world.process=1"), {}, "is set for you"),
        ("train", ("--", "--model=a\nb"), {}, "cannot be printed"),
        ("rollout", ("--slices=2",), {}, "one slice"),
        ("rollout", (), {"lines": "--model=m"}, "_rollout.flags"),
    ],
)
def test_bad_input_is_refused_by_name(launch, role, args, options, cause):
    reply = launch("gke.py", role, *args, **options)
    assert reply.returncode in (1, 2) and cause in reply.stderr and "Traceback" not in reply.stderr
