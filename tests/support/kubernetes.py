"""Runs a command beside a real cluster of one node: python -m tests.support.kubernetes COMMAND ...

It needs root, and on the PATH etcd, Kubernetes' servers, kubelet and kubectl, containerd, Podman and openssl.
Everything runs in namespaces of its own, which reach no network and end with the command. The command gets
only the rights that launch/sandboxes.yaml grants. Nothing here enforces network policies.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import images

SERVER, SERVICE, NODE = "https://127.0.0.1:6443", "10.96.0.1", "10.98.0.1"
# The kubelet would set these for the whole machine, so it is shown copies that it is content with.
TUNABLES = {
    **{"vm/overcommit_memory": 1, "vm/panic_on_oom": 0, "kernel/panic": 10, "kernel/panic_on_oops": 1},
    **{"kernel/keys/root_maxkeys": 1_000_000, "kernel/keys/root_maxbytes": 25_000_000},
}
CONTAINERD = """
version = 2
root = "{folder}/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni"}}
[plugins."io.containerd.internal.v1.opt"]
path = "{folder}/opt"
"""
NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "type": "ptp",
    "ipam": {"type": "host-local", "subnet": "10.99.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]},
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": NODE,
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "failSwapOn": False,
    "resolvConf": "",
    "evictionHard": {"nodefs.available": "1%", "imagefs.available": "1%"},
    "imageGCHighThresholdPercent": 100,
}
LOAD_IMAGE = "ctr --namespace=k8s.io images import -"


def sh(command, **options):
    return subprocess.run(
        command, shell=True, check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


def serve(command):
    with open(f"{command.split()[0]}.log", "w") as log:
        subprocess.Popen(command.split(), stdout=log, stderr=log)


def wait_for(command):
    print(f"Waiting for: {command}", file=sys.stderr)
    for _ in range(180):
        if not subprocess.run(command, shell=True, capture_output=True).returncode:
            return
        time.sleep(1)
    sys.exit(sh("tail -n 5 *.log"))


def write_kubeconfig(path, token):
    cluster = {"server": SERVER, "insecure-skip-tls-verify": True}
    config = {
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": {"token": token}}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "x",
    }
    Path(path).write_text(json.dumps({"apiVersion": "v1", "kind": "Config"} | config))
    return str(Path(path).resolve())


def start(folder):
    """Returns the variables that give a command the cluster."""
    sh(f"ip link set lo up && ip link add node up type bridge && ip address add {NODE}/24 dev node")
    sh("for place in /run /var/log /var/lib; do mount -t tmpfs tmpfs $place; done; mount --make-rshared /")
    for number, (name, value) in enumerate(TUNABLES.items()):
        sh(f"echo {value} >tunable{number} && mount --bind tunable{number} /proc/sys/{name}")
    sh("openssl genrsa -out key.pem 2048; echo admin,admin,admin,system:masters >tokens.csv")
    admin = os.environ["KUBECONFIG"] = write_kubeconfig("admin.json", "admin")

    serve("etcd --data-dir=/run/etcd")
    serve(
        "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --cert-dir=certs "
        f"--advertise-address={NODE} --service-cluster-ip-range=10.96.0.0/24 --authorization-mode=RBAC "
        "--token-auth-file=tokens.csv --service-account-key-file=key.pem --service-account-issuer=here "
        "--service-account-signing-key-file=key.pem --kubelet-preferred-address-types=InternalIP"
    )
    podman, failure = images.store()
    assert not failure, failure
    pause = images.build(podman, instructions='ENTRYPOINT ["sleep", "infinity"]')
    Path("cni").mkdir()
    Path("cni/pods.conf").write_text(json.dumps(NETWORK))
    Path("containerd.toml").write_text(CONTAINERD.format(folder=folder, pause=pause))
    Path("kubelet.json").write_text(json.dumps(KUBELET))
    serve("containerd --config=containerd.toml")
    wait_for(f"{podman} save {pause} | {LOAD_IMAGE}")
    wait_for("kubectl get --raw /readyz")
    serve(f"kube-controller-manager --kubeconfig={admin} --leader-elect=false --bind-address=127.0.0.1")
    serve(f"kube-scheduler --kubeconfig={admin} --leader-elect=false --bind-address=127.0.0.1")
    serve(
        f"kubelet --kubeconfig={admin} --config=kubelet.json --root-dir={folder}/kubelet "
        f"--hostname-override=node --node-ip={NODE}"
    )
    sh(f"kubectl apply -f {Path(__file__).parents[2]}/launch/sandboxes.yaml; kubectl create sa swe17")
    wait_for("kubectl wait --for=condition=Ready node/node && kubectl get sa -n swe17-sandboxes default")
    own = write_kubeconfig("swe17.json", sh("kubectl create token swe17").strip())
    return {"KUBECONFIG": own, "SWE17_TEST_ADMIN": admin, "SWE17_TEST_LOAD_IMAGE": LOAD_IMAGE}


def main(folder, *command):
    here = os.getcwd()
    os.chdir(folder)
    sys.exit(subprocess.run(command, env=os.environ | start(folder), cwd=here).returncode)


if __name__ == "__main__":
    if os.getpid() == 1:
        main(*sys.argv[1:])
    with tempfile.TemporaryDirectory(prefix="swe17-cluster-") as scratch:
        apart = "unshare", "--net", "--pid", "--mount-proc", "--kill-child"
        sys.exit(
            subprocess.run([*apart, sys.executable, "-m", __spec__.name, scratch, *sys.argv[1:]]).returncode
        )
