"""Calls to a cluster through the official client, with plain JSON for answers and the providers' errors."""

import json
import os
from functools import cached_property
from typing import Any

from flash.core.errors import first_line
from flash.providers.base import DeclinedError, ProviderError

Json = dict[str, Any]
PAGE_SIZE = 500


class Cluster:
    """The cluster of a kubeconfig's context, or else the one that the server runs in."""

    def __init__(self, context: str | None) -> None:
        self._context = context

    def call(self, method: str, *arguments: Any, missing_ok: bool = False, **options: Any) -> Json:
        """`method` is one of the client's core, batch or networking methods."""
        from kubernetes.client import ApiException, BatchV1Api, CoreV1Api, NetworkingV1Api
        from urllib3.exceptions import HTTPError

        groups = {"job": BatchV1Api, "policy": NetworkingV1Api}
        api = groups.get(method.rpartition("_")[2], CoreV1Api)(self._client)
        try:
            # The client's own models take seconds to build for the pods of a large cluster.
            response = getattr(api, method)(*arguments, _preload_content=False, _request_timeout=30, **options)
            return json.loads(response.data)
        except ApiException as error:
            if missing_ok and error.status == 404:
                return {}
            declined = error.status in (400, 401, 403, 404, 413, 422)
            raise (DeclinedError if declined else ProviderError)(f"Kubernetes: {_message(error)}") from None
        except (HTTPError, ValueError) as error:
            raise ProviderError(f"Kubernetes did not answer: {first_line(error)}") from None

    def list(self, method: str, *arguments: Any, **options: Any) -> list[Json]:
        items: list[Json] = []
        while True:
            page = self.call(method, *arguments, limit=PAGE_SIZE, **options)
            items += page["items"]
            options["_continue"] = page["metadata"].get("continue")
            if not options["_continue"]:
                return items

    @cached_property
    def _client(self) -> Any:
        """Made on first use: a kubeconfig may run a program to log in."""
        from kubernetes import client, config

        configuration = client.Configuration()
        file = os.environ.get("KUBECONFIG")
        configuration.retries = False  # The server decides what is tried again.
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and not (file or self._context):
                config.load_incluster_config(configuration)
            else:
                config.load_kube_config(file, self._context, configuration)
        except config.ConfigException as error:
            raise DeclinedError(f"Kubernetes: {first_line(error)} (KUBECONFIG, FLASH_KUBERNETES_CONTEXT)") from None
        except Exception as error:  # A parser's message would quote the file, which holds keys.
            raise DeclinedError(f"Kubernetes: the kubeconfig cannot be read ({type(error).__name__})") from None
        return client.ApiClient(configuration)


def _message(error: Any) -> str:
    try:
        return json.loads(error.body)["message"]
    except (ValueError, KeyError, TypeError):
        return f"{error.status} {error.reason}"
