"""`flash login`, `logout` and `whoami`."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from flash.cli.options import Json
from flash.core.errors import FlashError, NotFoundError, RefusedError

if TYPE_CHECKING:
    from flash.core.accounts import Identity


def login(
    api_url: Annotated[str | None, typer.Option(metavar="URL", help="Default: FLASH_API_URL, or the last.")] = None,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="Default: asked for, or read from standard input.")
    ] = None,
    freesolo_url: Annotated[str | None, typer.Option(hidden=True)] = None,
    json: Json = False,
) -> None:
    """Use a shared server from now on. The key is checked, and stored for that URL alone."""
    from flash.cli.output import console
    from flash.client import Client
    from flash.client.login import Login, config_file, is_hosted, is_server_url, shared_url, store_login
    from flash.client.responses import NotAServerError
    from flash.common.settings import load_settings

    url = (api_url or shared_url() or "").rstrip("/")
    if url and not is_server_url(url):
        raise FlashError("--api-url must be the server's address and no more, as in https://flash.example.com")
    if freesolo_url or is_hosted(url):
        raise FlashError("Flash does not use Freesolo's platform; give the address of a `flash-server` as --api-url")
    if not url:
        raise FlashError("name the shared server with --api-url; to train on this machine, no login is needed")
    warn_if_unencrypted(url)
    key = (api_key or _ask_for_key(url)).strip()
    if not key:
        raise FlashError("no key was given; type it when asked, pipe it in, or use --api-key")
    try:
        me = Client(url, key, patience=2).me()
    except RefusedError:
        raise FlashError(f"{url} does not accept this key; it is wrong or revoked. Nothing was stored") from None
    except (NotFoundError, NotAServerError, ValueError, TypeError):
        raise FlashError(f"{url} is not a Flash server that takes logins; give its address without /v1") from None
    store_login(Login(url, key))
    settings = load_settings()
    if settings.api_url and settings.api_url.rstrip("/") != url:
        console.warn("FLASH_API_URL names another server, and overrides this login until you unset it")
    if settings.api_key not in (None, key):
        console.warn(f"{_key_variable()} holds another key, and overrides this one until you unset it")
    if json:
        console.print_json(_facts(me, url, str(config_file())))
    else:
        console.say(f"Logged in to {url} as {me.org.name}, with the {me.scope} key `{me.key_name}`.")
        console.say(f"It is stored in {config_file()}. `flash logout` goes back to training on this machine.")


def logout(json: Json = False) -> None:
    """Forget the stored key. It stays valid until it is revoked."""
    from flash.cli.output import console
    from flash.client.login import forget_login
    from flash.common.settings import load_settings

    forgotten = forget_login()
    if load_settings().api_url:
        console.warn("FLASH_API_URL is set, so commands still go to that server")
    if json:
        console.print_json({"logged_out": forgotten is not None, "url": forgotten and forgotten.url})
    elif forgotten:
        console.say(f"Logged out of {forgotten.url}. The key stays valid until `flash keys revoke`.")
    else:
        console.say("You were not logged in.")


def whoami(json: Json = False) -> None:
    """Show the server, the organisation and the key that commands use."""
    from flash.cli.commands.accounts import describe_limits
    from flash.cli.connection import connect
    from flash.cli.output import console
    from flash.client.login import shared_url

    client = connect()
    try:
        me = client.me()
        source = key_source()
    except RefusedError:
        raise FlashError(f"{client.url} does not accept the key from {key_source()}; it is wrong or revoked") from None
    if json:
        console.print_json(_facts(me, client.url, source))
        return
    key = [me.key_name, *filter(None, [me.key_id]), f"scope {me.scope}", f"from {source}"]
    lines = {
        "plane": client.url + ("" if shared_url() else " (embedded, on this machine)"),
        "organisation": me.org.name + " (you operate this server)" * me.operator,
        "key": ", ".join(key),
        "limits": describe_limits(me.org),
    }
    for label, value in lines.items():
        console.out.print(console.text(f"{label:<14}", "dim") + console.text(value))


def key_source() -> str:
    from flash.client.login import config_file, shared_url
    from flash.common.settings import load_settings

    if not shared_url():
        return "the embedded server"
    return _key_variable() if load_settings().api_key else str(config_file())


def warn_if_unencrypted(url: str) -> None:
    from urllib.parse import urlsplit

    from flash.cli.output import console
    from flash.common.addresses import is_loopback

    if urlsplit(url).scheme == "http" and not is_loopback(url):
        console.warn("over http, the key and the runs' secrets travel unencrypted")


def _ask_for_key(url: str) -> str:
    from flash.common.settings import load_settings

    if sys.stdin.isatty():
        return typer.prompt(f"API key for {url}", hide_input=True, err=True)
    return sys.stdin.readline().strip() or load_settings().api_key or ""


def _key_variable() -> str:
    import os

    return "FLASH_API_KEY" if os.environ.get("FLASH_API_KEY") else "FREESOLO_API_KEY"


def _facts(me: "Identity", url: str, source: str) -> dict[str, Any]:
    return {"url": url, **me.model_dump(), "key_source": source}
