"""Loads the providers that `flash.core.machines.PROVIDERS` names."""

from functools import cache
from pkgutil import resolve_name

from flash.common.settings import Settings
from flash.core.machines import PROVIDERS
from flash.plan.timeline import BOOT_SECONDS
from flash.providers.base import NotConfiguredError, Provider


@cache
def provider_class(name: str) -> type[Provider]:
    """For its `capabilities` and `timeouts`, which also hold for the old machines of one that is not configured."""
    return resolve_name(PROVIDERS[name].path)


def cold_start_seconds(name: str) -> float:
    """The least that a machine there is paid for before its first step."""
    return BOOT_SECONDS if PROVIDERS[name].is_cloud else 0


def configure_all(settings: Settings) -> tuple[dict[str, Provider], dict[str, str]]:
    """Those that are configured, and for each of the others why it is not. The server adds the one with members."""
    providers = {}
    unconfigured = {}
    for name in PROVIDERS:
        try:
            if not provider_class(name).capabilities.has_members:
                providers[name] = provider_class(name).configure(settings)
        except NotConfiguredError as error:
            unconfigured[name] = str(error)
        except ModuleNotFoundError as error:
            unconfigured[name] = f"it needs the Python module `{error.name}`"
    return providers, unconfigured
