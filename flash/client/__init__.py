"""The typed client of the REST API. docs/reference/api.md describes it."""

from flash.client.client import Client

__all__ = ["Client"]
