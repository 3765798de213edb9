"""The typed client of the REST API. docs/api.md describes it."""

from flash.client.user import Client

__all__ = ["Client"]
