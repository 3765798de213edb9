"""The `kubernetes` provider, on a real control plane and under the access that docs/operations/containers.md grants."""

import json
import os
from dataclasses import replace

import pytest

from flash.common.settings import Settings
from flash.core.machines import COUNTS, CPU
from flash.providers.base import DeclinedError, NoCapacityError, NotConfiguredError, OfferQuery, ProviderError
from flash.providers.kubernetes.provider import KubernetesProvider
from tests.providers.cluster import JOBS, NAMESPACE, PODS, SECRETS, control_plane, documented_access
from tests.providers.contract import Contract, Harness
from tests.support.fakes.kubelet import H100_LABELS, Kubelet
from tests.support.harness.command import wait_until

pytest.importorskip("kubernetes", reason="needs the kubernetes extra, which the CPU lock has")
POLICIES = f"/apis/networking.k8s.io/v1/namespaces/{NAMESPACE}/networkpolicies"
OTHERS_PODS = "/api/v1/namespaces/default/pods"


class KubernetesHarness(Harness):
    command = ("sleep", "600")

    def __init__(self, cluster, kubelet):
        self.cluster = cluster
        self.kubelet = kubelet

    def provider(self):
        return KubernetesProvider.configure(Settings())

    def existing(self):
        alive = {name for name, container in list(self.kubelet.containers.items()) if container.status is None}
        pods = {pod["metadata"]["labels"]["job-name"] for pod in self.cluster.named(PODS).values()}
        return set(self.cluster.named(JOBS)) | pods | alive

    def make_foreign(self, name):
        pod = {"restartPolicy": "Never", "containers": [{"name": "one", "image": self.image, "command": self.command}]}
        self.cluster("POST", JOBS, {"metadata": {"name": name}, "spec": {"template": {"spec": pod}}})

    def variables(self, name):
        container = self.kubelet.containers.get(name)
        return container and container.variables

    def kill(self, name):
        self.kubelet.containers[name].kill()

    def take(self, offer, cards=4):
        container = {"name": "one", "image": self.image, "resources": {"limits": {"nvidia.com/gpu": str(cards)}}}
        pod = {"metadata": {"generateName": "theirs-"}, "spec": {"nodeName": "gpu", "containers": [container]}}
        self.cluster("POST", OTHERS_PODS, pod)

    def pod(self, name):
        (pod,) = [pod for pod in self.cluster.named(PODS).values() if pod["metadata"]["labels"]["job-name"] == name]
        return pod


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture(autouse=True)
def no_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("FLASH_KUBERNETES_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))  # Never the developer's own.


def settle(monkeypatch, **values):
    for name, value in values.items():
        monkeypatch.setenv(f"FLASH_KUBERNETES_{name.upper()}", str(value))


def shapes(provider):
    return {(offer.gpu, offer.count): offer for offer in provider.offers(OfferQuery(COUNTS))}


def failure(scene, order):
    return scene.until(lambda: (found := scene.find(order.name)).state == "failed" and found, "failed").detail


@pytest.fixture
def harness(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig_of("flash-plane")))
    settle(monkeypatch, namespace=NAMESPACE, card_hourly_usd=1.5)
    with Kubelet(cluster, tmp_path, {Harness.image: {}}) as kubelet:
        kubelet.add_node("cpu")
        kubelet.add_node("gpu", 4)
        yield KubernetesHarness(cluster, kubelet)
        kubelet.lets_pods_go = True
        cluster("DELETE", JOBS, propagationPolicy="Background")
        wait_until(lambda: not cluster.named(JOBS) and not cluster.named(PODS))
    cluster("DELETE", OTHERS_PODS, gracePeriodSeconds=0)
    cluster("DELETE", "/api/v1/nodes")


class TestKubernetes(Contract):
    def test_a_pod_gets_its_gpus_and_nothing_of_the_cluster(self, scene, harness):
        harness.kubelet.add_node("other", 8, H100_LABELS | {"nvidia.com/gpu.product": "NVIDIA-H100-PCIe"})
        command = ["sh", "-c", "sleep 600; :", "$(FLASH_WORKER_TOKEN) $$ $"]
        order = replace(scene.order(shapes(scene.provider)["H100 SXM", 2]), command=command)
        machine = scene.start(order)
        pod = harness.pod(order.name)["spec"]
        assert pod["nodeName"] == "gpu" and pod["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "2"}
        assert pod["volumes"] == [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
        assert harness.kubelet.containers[order.name].arguments == command and machine.hourly_usd == 3
        shown = json.dumps([harness.cluster.named(JOBS), harness.cluster.named(PODS)])
        assert order.variables["FLASH_WORKER_TOKEN"] not in shown and order.name in harness.cluster.named(SECRETS)
        scene.end(machine)
        wait_until(lambda: order.name not in harness.cluster.named(SECRETS))

    def test_a_gang_is_an_indexed_job_that_only_its_own_pods_reach_and_fails_as_one(self, scene, harness):
        harness.kubelet.add_node("second", 4)
        gangs = {(one.count, one.nodes): one for one in scene.provider.offers(OfferQuery([2, 4], nodes=3))}
        assert set(gangs) == {(2, 1), (4, 1), (4, 2), (8, 2)}
        order = scene.order(gangs[4, 2])
        order = replace(order, name=order.name[:56])
        machine = scene.start(order)
        assert machine.hourly_usd == 4 * 1.5
        with pytest.raises(NoCapacityError):
            scene.provider.launch(scene.order(gangs[8, 2]))
        assert harness.cluster.named(JOBS)[order.name]["spec"]["completionMode"] == "Indexed"
        pods = [pod["spec"] for pod in harness.cluster.named(PODS).values()]
        assert sorted(pod["nodeName"] for pod in pods) == ["gpu", "second"]
        assert [pod["containers"][0]["resources"]["limits"] for pod in pods] == [{"nvidia.com/gpu": "2"}] * 2
        for rank in "01":
            own = {"FLASH_NODE_RANK": rank, "FLASH_NODE_ADDRESS": "127.0.0.1"}
            assert (order.variables | own).items() <= harness.variables(f"{order.name}-{rank}").items()
        gang = {"matchLabels": {"flash/machine": order.name}}
        policy = harness.cluster.named(POLICIES)[order.name]["spec"]
        assert (policy["podSelector"], policy["ingress"]) == (gang, [{"from": [{"podSelector": gang}]}])
        harness.kill(f"{order.name}-1")
        failure(scene, order)
        scene.end(machine)
        wait_until(lambda: not harness.existing() and not harness.cluster.named(POLICIES))

    def test_offers_are_what_the_nodes_have_left(self, scene, harness):
        mig = {"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-80GB-MIG-3g.40gb", "nvidia.com/gpu.memory": "40192"}
        harness.kubelet.add_node("sliced", 2, mig)
        harness.take(None, cards=1)
        offers = {shape: offer.available for shape, offer in shapes(scene.provider).items()}
        sliced = {("NVIDIA A100 SXM4 80GB MIG 3g.40gb", 1): True}
        assert offers == {("H100 SXM", 1): True, ("H100 SXM", 2): True, ("H100 SXM", 4): False} | sliced
        pair = shapes(scene.provider)["H100 SXM", 2]
        scene.provider.launch(scene.order(pair))
        with pytest.raises(NoCapacityError):  # Whether or not the first has been scheduled yet.
            scene.provider.launch(scene.order(pair))

    @pytest.mark.parametrize(
        ("node", "words"),
        [
            ({"unschedulable": True}, "odd is cordoned"),
            ({"ready": False}, "odd is not ready"),
            ({"taints": [{"key": "team", "effect": "NoSchedule"}]}, "odd has the taint team"),
            ({"labels": {}}, "odd lacks the labels nvidia.com/gpu.product"),
            ({"labels": H100_LABELS | {"nvidia.com/gpu.replicas": "4"}}, "odd shares each GPU"),
            ({"labels": H100_LABELS | {"nvidia.com/cuda.driver-version.major": "550"}}, "odd has driver 550"),
            ({"cards": 0}, "no node has any nvidia.com/gpu"),
        ],
    )
    def test_an_unusable_node_is_not_offered(self, harness, node, words):
        harness.kubelet.add_node("odd", **{"cards": 8} | node)
        assert max(count for _, count in shapes(harness.provider())) == 4
        harness.cluster("DELETE", "/api/v1/nodes/gpu")
        with pytest.raises(ProviderError, match=words):
            shapes(harness.provider())

    def test_the_cpu_is_offered_only_when_asked(self, scene, harness, monkeypatch):
        assert (CPU, 1) not in shapes(scene.provider)
        settle(monkeypatch, cpu_runs=1)
        scene.provider = harness.provider()
        machine = scene.start(scene.order(shapes(scene.provider)[CPU, 1]))
        assert harness.pod(machine.name)["spec"]["nodeName"] == "cpu"
        assert not shapes(scene.provider)[CPU, 1].available and shapes(scene.provider)["H100 SXM", 4].available

    def test_a_machine_is_listed_for_as_long_as_its_pod_exists(self, scene, harness):
        machine = scene.start()
        harness.kubelet.lets_pods_go = False
        scene.provider.terminate(machine)
        wait_until(lambda: "deletionTimestamp" in harness.pod(machine.name)["metadata"])
        assert scene.find(machine.name).state == "ending"
        harness.cluster("PATCH", f"{JOBS}/{machine.name}", {"metadata": {"finalizers": None}})
        assert not harness.cluster.named(JOBS) and scene.find(machine.name).state == "ending"
        harness.kubelet.lets_pods_go = True
        scene.end(machine)

    def test_failures_say_why(self, scene, harness, monkeypatch):
        absent = replace(scene.order(), image="absent:1")
        scene.provider.launch(absent)
        broken = replace(scene.order(), command=["sh", "-c", "echo no driver; exit 3"])
        scene.provider.launch(broken)
        large = replace(scene.order(), disk_gb=5000)
        scene.provider.launch(large)
        evicted = scene.start()
        harness.cluster("DELETE", f"{PODS}/{harness.pod(evicted.name)['metadata']['name']}")
        assert failure(scene, absent) == 'ImagePullBackOff: Back-off pulling image "absent:1"'
        assert failure(scene, broken) == "Error: exit status 3: no driver"
        assert failure(scene, evicted) == "its pod was deleted"
        scene.until(lambda: "Insufficient ephemeral-storage" in scene.find(large.name).detail, "unschedulable")
        assert scene.find(large.name).state == "starting"
        settle(monkeypatch, pending_seconds=0)
        scene.provider = harness.provider()
        assert failure(scene, large).startswith("Unschedulable")

    def test_a_job_that_may_make_no_pod_fails(self, scene, harness, monkeypatch):
        settle(monkeypatch, pending_seconds=0, runtime_class="absent")
        scene.provider = harness.provider()
        order = scene.order()
        scene.provider.launch(order)
        assert "the Job has made no pod" in failure(scene, order)

    def test_without_the_right_to_make_secrets_it_is_declined_and_no_job_stays(self, scene, harness, monkeypatch):
        """Nor may this account see the pods of other namespaces, which offers can do without."""
        for thing in documented_access()[1:]:
            thing = json.loads(json.dumps(thing).replace("flash-plane", "lesser").replace('"secrets"', '"events"'))
            if thing["kind"] == "ClusterRole":
                thing["rules"] = [{"apiGroups": [""], "resources": ["nodes"], "verbs": ["list"]}]
            harness.cluster.apply(thing)
        order = scene.order()
        monkeypatch.setenv("KUBECONFIG", str(harness.cluster.kubeconfig_of("lesser")))
        with pytest.raises(DeclinedError, match='cannot create resource "secrets"'):
            harness.provider().launch(order)
        assert not harness.cluster.named(JOBS)


def test_a_kubeconfig_that_does_not_work_is_named(cluster, tmp_path, monkeypatch):
    def refused(words, kubeconfig, **values):
        monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
        settle(monkeypatch, namespace=NAMESPACE, **values)
        with pytest.raises(DeclinedError, match=words) as caught:
            KubernetesProvider.configure(Settings()).machines()
        assert "hunter2" not in str(caught.value)

    (tmp_path / "torn").write_text("users: [{token: hunter2")
    refused("cannot be read", tmp_path / "torn")
    refused("No configuration found", tmp_path / "absent")
    refused("Unauthorized", cluster.kubeconfig("stranger", "hunter2"))
    refused("FLASH_KUBERNETES_CONTEXT", cluster.kubeconfig("stranger", "hunter2"), context="other")


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({}, "FLASH_KUBERNETES_NAMESPACE is not set"),
        ({"namespace": "../Flash"}, "FLASH_KUBERNETES_NAMESPACE=../Flash"),
        ({"namespace": "flash", "card_hourly_usd": "-1"}, "FLASH_KUBERNETES_CARD_HOURLY_USD=-1"),
        ({"namespace": "flash", "models": "/models"}, "FLASH_KUBERNETES_MODELS_CLAIM"),
    ],
)
def test_it_is_configured_only_when_asked(monkeypatch, values, words):
    settle(monkeypatch, **values)
    with pytest.raises(NotConfiguredError, match=words):
        KubernetesProvider.configure(Settings())
