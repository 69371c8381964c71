"""Containers on Kubernetes, a pod for each. launch/sandboxes.yaml has the rights and rules that they need."""

import contextlib
import functools
import json
import math
import secrets
import threading
import time
from collections.abc import Iterator
from typing import Any

import kubernetes
import urllib3
import websocket

from swe17_jax.errors import SandboxError
from swe17_jax.progress import say_once
from swe17_jax.sandbox import shell
from swe17_jax.sandbox.config import MAX_BUILD_MB, SandboxConfig
from swe17_jax.sandbox.container import CAPABILITIES, ENVIRONMENT
from swe17_jax.sandbox.procfs import ProcessTree
from swe17_jax.sandbox.watch import Watch

_OURS, _NETWORK = {"app.kubernetes.io/name": "swe17-sandbox"}, "swe17/network"
_START_S = 1800.0  # enough for a new node and a large image
_REQUEST_S, _PING_S, _SWEEP_S = 60.0, 30.0, 300.0
_CONNECT_S = 3.0  # for the cluster to act on a changed label
_LIFE_S = 86_400  # ends a pod whose host has vanished without closing its connection
_IDLE_S = 60
_HOPELESS = ("InvalidImageName", "ErrImageNeverPull", "ImagePullBackOff", "CreateContainerError")
_STATUS = 3  # the channel on which the cluster says how the shell ended

# Process 1. It ends the pod once no shell has run for a while, and so outlives no host. The shell is the only
# other process with no parent inside. It is not process 1 itself, whose output the cluster would log.
_KEEPER = f"""
trap : HUP INT QUIT TERM USR1 USR2 PIPE ALRM
seen=$SECONDS
while ((SECONDS - seen < {_IDLE_S})); do
    read -r -t 2
    for file in /proc/[0-9]*/stat; do
        read -r pid _ _ parent _ <$file && [ $pid != 1 ] && [ "$parent" = 0 ] && seen=$SECONDS
    done
done 2>/dev/null
exit 0
"""
_REACH_CLUSTER = "timeout 2 bash -c ': </dev/tcp/$KUBERNETES_SERVICE_HOST/$KUBERNETES_SERVICE_PORT'"
_UNREACHED = (1, 124)  # its statuses for a refusal, and for no answer

_swept: dict[str, float] = {}  # when, by namespace
_isolating: set[str] = set()  # the namespaces whose pods were seen to have no network


def manifest(config: SandboxConfig, name: str, image: str) -> dict[str, Any]:
    """The pod of one sandbox."""
    size = {"cpu": f"{config.cpus:.3f}", "memory": f"{config.memory_mb}Mi"}
    container = {
        "name": "sandbox",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["bash", "-c", _KEEPER.replace("$", "$$")],  # Kubernetes expands $(NAME)
        "stdin": True,  # on which the keeper sleeps
        "env": [{"name": key, "value": value} for key, value in ENVIRONMENT.items()],
        "resources": {
            "requests": size | {"ephemeral-storage": f"{config.disk_mb}Mi"},
            "limits": size | {"ephemeral-storage": f"{max(config.disk_mb, MAX_BUILD_MB)}Mi"},
        },
        "securityContext": {
            "runAsUser": 0,
            "runAsGroup": 0,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"], "add": list(CAPABILITIES)},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "labels": _OURS | {_NETWORK: "on" if config.network == "all" else "off"},
            "annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"},
        },
        "spec": {
            "containers": [container],
            "hostname": "sandbox",
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": 1,
            "activeDeadlineSeconds": _LIFE_S,
        },
    }


def sweep(namespace: str) -> None:
    """Deletes the pods that have ended, such as those of a killed host."""
    _swept[namespace] = time.monotonic()
    with _requests(namespace) as api:
        api.delete_collection_namespaced_pod(
            namespace,
            label_selector=",".join(f"{key}={value}" for key, value in _OURS.items()),
            field_selector="status.phase!=Pending,status.phase!=Running",
            _request_timeout=_REQUEST_S,
        )


class Pod:
    """Implements `shell.Container`. A command's time is by the clock, since the pod has cores of its own."""

    def __init__(self, config: SandboxConfig, image: str) -> None:
        self._config, self._namespace = config, config.namespace
        self._name = f"swe17-{secrets.token_hex(8)}"
        self._socket: websocket.WebSocket | None = None
        self._over = ""  # the limit at which the cluster ended it
        self._closed = threading.Event()
        if time.monotonic() - _swept.get(self._namespace, -math.inf) > _SWEEP_S:
            sweep(self._namespace)
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            self._start(image)
            threading.Thread(target=self._ping, name="pod", daemon=True).start()
            if config.network != "all" and self._namespace not in _isolating:
                self._check_isolation()
            undo.pop_all()

    def send(self, data: bytes) -> None:
        """Writes to the shell's input."""
        with self._streaming(_REQUEST_S) as socket:
            for first in range(0, len(data), 1 << 20):
                socket.send_binary(b"\0" + data[first : first + (1 << 20)])

    def receive(self, timeout_s: float) -> list[tuple[int, bytes]]:
        """What the shell has written."""
        with self._streaming(timeout_s) as socket:
            try:
                opcode, frame = socket.recv_data()
            except websocket.WebSocketTimeoutException:
                return []
        if opcode == websocket.ABNF.OPCODE_CLOSE:
            raise self._lost("its connection was closed", by_signal=False)
        if frame[0] == _STATUS and frame[1:]:
            status = json.loads(frame[1:])
            raise self._lost(status.get("message", ""), by_signal=status.get("reason") == "NonZeroExitCode")
        return [(frame[0], frame[1:])] if frame[1:] else []

    def watch(self, config: SandboxConfig) -> Watch:
        """Begins to time a command. The cluster holds the other limits."""
        return Watch(config, ProcessTree(-1), None)

    def connect(self) -> None:
        """Gives it the network."""
        with _requests(self._namespace) as api:
            labels = {"metadata": {"labels": {_NETWORK: "on"}}}
            api.patch_namespaced_pod(self._name, self._namespace, labels, _request_timeout=_REQUEST_S)
        time.sleep(_CONNECT_S)

    def close(self) -> None:
        """Deletes the pod. If that fails, it ends by itself and a later sweep finds it."""
        if not self._closed.is_set():
            self._closed.set()
            self._hang_up()
            with contextlib.suppress(SandboxError), _requests(self._namespace) as api:
                api.delete_namespaced_pod(self._name, self._namespace, _request_timeout=_REQUEST_S)

    def _start(self, image: str) -> None:
        began, pod = time.monotonic(), manifest(self._config, self._name, image)
        with _requests(self._namespace) as api:
            api.create_namespaced_pod(self._namespace, pod, _request_timeout=_REQUEST_S)
        while (status := self._status()).get("phase") != "Running":
            waited, (reason, message) = time.monotonic() - began, _explanation(status)
            if status.get("phase") != "Pending" or reason in _HOPELESS or waited > _START_S:
                raise SandboxError(f"a pod of the image {image!r} does not start: {reason} {message}")
            if waited > 15:
                say_once(f"Waiting for a pod of {image}: {reason} {message}")
            time.sleep(min(0.1 + waited / 10, 5))

    def _check_isolation(self) -> None:
        """A cluster accepts a NetworkPolicy even if nothing there enforces it."""
        config = SandboxConfig(timeout_s=_REQUEST_S)
        reply = shell.run(self, _REACH_CLUSTER, b"", config)
        if reply.status not in (0, *_UNREACHED):
            raise SandboxError(f"cannot tell whether pods have the network: {reply.stderr.text()[-300:]}")
        if reply.status == 0:
            raise SandboxError(
                f"pods in the namespace {self._namespace!r} can reach the network. "
                "Apply launch/sandboxes.yaml, in a cluster that enforces network policies"
            )
        _isolating.add(self._namespace)

    def _status(self) -> dict[str, Any]:
        with _requests(self._namespace) as api:
            reply = api.read_namespaced_pod(
                self._name, self._namespace, _preload_content=False, _request_timeout=_REQUEST_S
            )
            return json.loads(reply.data).get("status", {})

    @contextlib.contextmanager
    def _streaming(self, timeout_s: float) -> Iterator[websocket.WebSocket]:
        """The shell's connection. A new shell is started if a command has killed the last."""
        if self._closed.is_set():
            raise SandboxError("the pod has been deleted")
        if self._over:
            raise shell.Killed(self._over)
        if self._socket is None:
            with _requests(self._namespace) as api:
                self._socket = kubernetes.stream.stream(
                    api.connect_get_namespaced_pod_exec,
                    self._name,
                    self._namespace,
                    command=["bash", "-c", shell.SHELL],
                    **dict.fromkeys(("stdin", "stdout", "stderr"), True),
                    _preload_content=False,
                ).sock
        try:
            self._socket.settimeout(timeout_s)
            yield self._socket
        except (OSError, websocket.WebSocketException) as error:
            raise self._lost(str(error), by_signal=False) from None

    def _lost(self, cause: str, by_signal: bool) -> SandboxError:
        """Tells what the code in the pod did to itself from what the cluster did to it."""
        self._hang_up()
        time.sleep(_CONNECT_S)  # the pod's status lags behind its processes
        status = self._status()
        reason, message = _explanation(status)
        if reason == "OOMKilled":
            self._over = f"more than {self._config.memory_mb:,} MB of memory"
        elif reason == "Evicted" and "limit" in message:
            self._over = f"more than {max(self._config.disk_mb, MAX_BUILD_MB):,} MB of files"
        if self._over or (by_signal and status.get("phase") == "Running" and not reason):
            return shell.Killed(self._over)
        self.close()
        return SandboxError(f"the pod {self._name} was lost: {f'{reason} {message}'.strip() or cause}")

    def _hang_up(self) -> None:
        if socket := self._socket:
            self._socket = None
            socket.shutdown()

    def _ping(self) -> None:
        """Proxies drop a connection that is silent while the model thinks."""
        while not self._closed.wait(_PING_S):
            if socket := self._socket:
                with contextlib.suppress(OSError, websocket.WebSocketException):
                    socket.ping()


def _explanation(status: dict[str, Any]) -> tuple[str, str]:
    """The most telling reason and message in a pod's status."""
    states = [state for each in status.get("containerStatuses", []) for state in each["state"].values()]
    conditions = status.get("conditions", [])
    disruptions = [each for each in conditions if each["type"] == "DisruptionTarget"]
    found = next((each for each in (status, *disruptions, *states, *conditions) if each.get("reason")), {})
    return found.get("reason", ""), found.get("message", "")[:300]


@functools.cache
def _configuration() -> Any:
    """From $KUBECONFIG or ~/.kube/config, or else from the pod that this process runs in."""
    configuration = kubernetes.client.Configuration()
    try:
        kubernetes.config.load_kube_config(client_configuration=configuration)
    except kubernetes.config.ConfigException as error:
        try:
            kubernetes.config.load_incluster_config(configuration)
        except kubernetes.config.ConfigException:
            raise SandboxError(f"no Kubernetes cluster is configured; set KUBECONFIG: {error}") from None
    return configuration


@contextlib.contextmanager
def _requests(namespace: str) -> Iterator[Any]:
    """A client for one thread, since opening a stream changes it."""
    try:
        with kubernetes.client.ApiClient(_configuration()) as client:
            yield kubernetes.client.CoreV1Api(client)
    except kubernetes.client.ApiException as error:
        said = error.reason
        with contextlib.suppress(TypeError, ValueError, KeyError):
            said = json.loads(error.body or "")["message"]
        raise SandboxError(f"Kubernetes refuses a request in the namespace {namespace!r}: {said}") from None
    except (OSError, urllib3.exceptions.HTTPError) as error:
        raise SandboxError(f"Kubernetes cannot be reached: {error}") from None
