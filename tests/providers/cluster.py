"""A real Kubernetes control plane on loopback: etcd, the API server, the controllers and the scheduler."""

import json
import re
import secrets
import socket
import ssl
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import httpx
import yaml

from tests.support.harness.command import wait_until
from tests.support.harness.services import ROOT, program

NAMESPACE = "flash"
CONTROLLERS = "job,garbagecollector,serviceaccount,persistentvolume-binder"
PODS, SECRETS = (f"/api/v1/namespaces/{NAMESPACE}/{kind}" for kind in ("pods", "secrets"))
JOBS = f"/apis/batch/v1/namespaces/{NAMESPACE}/jobs"


class ControlPlane:
    def __init__(self, folder, url, token):
        self._folder = folder
        self._url = url
        trusted = ssl.create_default_context(cafile=folder / "cert.pem")
        headers = {"Authorization": f"Bearer {token}"}
        self._http = httpx.Client(base_url=url, headers=headers, verify=trusted, trust_env=False, timeout=60)

    def __call__(self, method, path, body=None, **query):
        """A call as the cluster's administrator."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        response = self._http.request(method, path, json=body, params=query, headers={"Content-Type": kind})
        if response.is_error:
            raise httpx.HTTPError(response.text)
        return response.json()

    def named(self, path):
        return {one["metadata"]["name"]: one for one in self("GET", path)["items"]}

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self._http.get("/readyz").is_success

    def apply(self, thing):
        group = "/api/v1" if thing["apiVersion"] == "v1" else f"/apis/{thing['apiVersion']}"
        within = f"/namespaces/{name}" if (name := thing["metadata"].get("namespace")) else ""
        self("POST", f"{group}{within}/{thing['kind'].lower()}s", thing)

    def kubeconfig(self, name, token):
        cluster = {"server": self._url, "certificate-authority": str(self._folder / "cert.pem")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "current-context": name,
        }
        file = self._folder / f"{name}.json"
        file.write_text(json.dumps(config))
        return file

    def kubeconfig_of(self, account):
        grant = self("POST", f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{account}/token", {"spec": {}})
        return self.kubeconfig(account, grant["status"]["token"])


def documented_access():
    """The manifest that operators are told to apply."""
    (text,) = re.findall(
        r"```yaml\n(apiVersion:.*?)```", (ROOT / "docs/operations/containers.md").read_text(), re.DOTALL
    )
    return list(yaml.safe_load_all(text))


@contextmanager
def control_plane(folder):
    with ExitStack() as stack:

        def start(name, **flags):
            command = [program(name), *(f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items())]
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            process = stack.enter_context(subprocess.Popen(command, env={}, stdout=log, stderr=log))
            stack.callback(process.kill)
            return process

        key = folder / "key.pem"
        cert = folder / "cert.pem"
        token = secrets.token_hex()
        request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=cluster -addext subjectAltName=IP:127.0.0.1".split()  # noqa: SIM905
        subprocess.run([program("openssl"), *request, "-keyout", key, "-out", cert], check=True, capture_output=True)
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        clients, peers, port = _free_ports(3)
        etcd = f"http://127.0.0.1:{clients}"
        peer = f"http://127.0.0.1:{peers}"
        start(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=peer,
            initial_advertise_peer_urls=peer,
            initial_cluster=f"default={peer}",
        )
        server = start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=port,
            endpoint_reconciler_type="none",
            service_cluster_ip_range="192.0.2.0/24",
            tls_cert_file=cert,
            tls_private_key_file=key,
            token_auth_file=folder / "tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer="flash-tests",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            enable_admission_plugins="OwnerReferencesPermissionEnforcement",
            disable_admission_plugins="TaintNodesByCondition",  # Only the node controller would lift that taint.
        )
        cluster = ControlPlane(folder, f"https://127.0.0.1:{port}", token)
        wait_until(lambda: server.poll() is not None or cluster.is_ready())
        assert server.poll() is None, (folder / "kube-apiserver.log").read_text()[-2000:]
        client = {"kubeconfig": cluster.kubeconfig("admin", token), "secure_port": 0, "leader_elect": "false"}
        start("kube-controller-manager", controllers=CONTROLLERS, kube_api_qps=500, **client)
        start("kube-scheduler", **client)
        for thing in documented_access():
            cluster.apply(thing)
        wait_until(lambda: "default" in cluster.named(f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts"))
        yield cluster


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
