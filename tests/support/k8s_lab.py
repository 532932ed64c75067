"""Fixtures for the real Kubernetes of k8s/lab.sh. The runner gets only the shipped RBAC, in a restricted namespace."""

import json
import subprocess

import pytest
import yaml

from tests.support.labs import BUG_A, Lab
from tests.support.real_runs import ROOT, eventually, verb

KINDS_THAT_RUNS_CREATE = "jobs,pods,services,secrets,configmaps,endpointslices"


class Cluster(Lab):
    def __init__(self, containers):
        super().__init__("k8s", containers.env["LAB_REGISTRY"])
        self.claim = self.folder / "claim"
        self.claim.mkdir()
        self.claim.chmod(0o777)
        self.env = {"KUBECONFIG": self.namespace("qualify", "restricted")}
        building = {"builder": "podman", "base": containers.base}
        building["repository"] = f"{containers.env['LAB_REGISTRY']}/stacks"
        (self.folder / "site").mkdir()
        for name, settings in {"runs": {}, "builds": building}.items():
            site = {"device": "cpu", "k8s": {"cpus_per_proc": 0.25}, "containers": settings}
            (self.folder / f"site/{name}.yaml").write_text(json.dumps(site))
        self.site = {name: ("launcher=k8s", "--config-dir", self.folder, f"site={name}") for name in ("runs", "builds")}
        for node in ("n1", "n2"):  # which are not real
            patch = json.dumps({"status": {key: {"nvidia.com/gpu": "2"} for key in ("capacity", "allocatable")}})
            self.kubectl("patch", "node", node, "--subresource=status", f"--patch={patch}")

    def kubectl(self, *arguments, manifest=None, namespace="qualify"):
        """As the cluster's administrator."""
        command = [self.folder / "bin/kubectl", f"--kubeconfig={self.folder}/admin.yaml", f"--namespace={namespace}"]
        result = subprocess.run(
            [*command, *arguments], input=manifest and json.dumps(manifest), capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def namespace(self, name, level):
        """Sets one up from the shipped files, and returns the kubeconfig of its account. Only the first sees nodes."""
        self.kubectl("create", "namespace", name)
        self.kubectl("label", "namespace", name, f"pod-security.kubernetes.io/enforce={level}")
        volume = {"capacity": {"storage": "100Gi"}, "accessModes": ["ReadWriteMany"], "storageClassName": "shared"}
        volume |= {"hostPath": {"path": str(self.claim)}, "claimRef": {"namespace": name, "name": "qualify"}}
        persistent_volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": volume}
        self.kubectl("apply", "--filename=-", manifest=persistent_volume)
        self.kubectl("apply", *(f"--filename={ROOT}/k8s/{file}.yaml" for file in ("rbac", "volume")), namespace=name)
        eventually(lambda: "Bound" in self.kubectl("get", "pvc", namespace=name))
        login = yaml.safe_load((self.folder / "admin.yaml").read_text())
        login["users"][0]["user"]["token"] = self.kubectl("create", "token", "qualify", "--duration=9h", namespace=name)
        login["contexts"][0]["context"]["namespace"] = name
        (self.folder / f"{name}.yaml").write_text(json.dumps(login))
        return str(self.folder / f"{name}.yaml")

    def items(self, kind, *options, namespace="qualify"):
        return json.loads(self.kubectl("get", kind, "--output=json", *options, namespace=namespace))["items"]

    def training_pods(self, node=None):
        pods = self.items("pods", "--selector=qualify/role=training")
        live = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"] and "nodeName" in pod["spec"]]
        live = [pod for pod in live if pod["status"]["phase"] in ("Pending", "Running")]
        return [pod["metadata"]["name"] for pod in live if node in (None, pod["spec"]["nodeName"])]

    def left(self, namespace="qualify"):
        """In the namespace, and on the claim."""
        names = self.kubectl("get", KINDS_THAT_RUNS_CREATE, "--output=name", namespace=namespace).split()
        return [name for name in names if name != "configmap/kube-root-ca.crt"] + list(self.claim.iterdir())


@pytest.fixture(scope="session")
def k8s_lab(container_lab):
    lab = Cluster(container_lab)
    yield lab
    lab.remove()


@pytest.fixture
def k8s(k8s_lab, containers, monkeypatch):
    """Every test must leave the namespace and the claim empty, by the product's own means."""
    yield k8s_lab.enter(monkeypatch)
    try:
        eventually(lambda: not k8s_lab.left(), seconds=30)
    except AssertionError:
        left = k8s_lab.left()
        k8s_lab.kubectl("delete", "jobs,services,secrets", "--all")
        subprocess.run(["find", k8s_lab.claim, "-mindepth", "1", "-delete"], check=False)
        pytest.fail(f"left behind: {left}")


@pytest.fixture(scope="session")
def pod_images(k8s_lab, container_lab):
    """Those of DeepSpeed 0.18.3 and 0.18.2, as `build` prints them."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        container_lab.enter(monkeypatch)
        status, output = verb("build", *k8s_lab.enter(monkeypatch).site["builds"], *BUG_A)
    assert status == 0, output
    return [line.strip() for line in output.splitlines() if line.startswith("  ") and "@sha256:" in line]
