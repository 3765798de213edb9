"""Finds the providers that this environment configures."""

from importlib import import_module

from flash.common.settings import Settings
from flash.providers.base import NotConfiguredError, Provider

# The pool lives in the server's database, so the server adds it.
_MODULES = {
    "local": "local",
    "docker": "docker",
    "kubernetes": "kubernetes.provider",
    "runpod": "runpod",
    "lambda": "lambda_cloud",
    "vast": "vast",
}


def configure_all(settings: Settings) -> tuple[dict[str, Provider], dict[str, str]]:
    """Those that are configured, and for each of the others why it is not. Nothing is called over the network."""
    providers, unconfigured = {}, {}
    for name, module in _MODULES.items():
        try:
            providers[name] = import_module(f"flash.providers.{module}").configure(settings)
        except NotConfiguredError as error:
            unconfigured[name] = str(error)
        except ModuleNotFoundError as error:
            unconfigured[name] = f"it needs the Python module `{error.name}`"
    return providers, unconfigured
