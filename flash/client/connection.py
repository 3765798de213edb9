"""HTTP to the server: the key, retries, and files that are checked by their digest."""

import ssl
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self, TypeVar

import httpx

from flash import __version__
from flash.client.responses import certificate_fault, checked, error_of, json_of
from flash.common.addresses import is_loopback
from flash.common.retries import Outage, retry_after
from flash.core.errors import DamagedError, DiskFullError, FlashError
from flash.core.ids import file_digest
from flash.core.wire import Checkpoint

T = TypeVar("T")

ANSWER_SECONDS = 120
CONNECT_SECONDS = 10
QUIET_TRIES = 5


class Connection:
    """Requests to one server with one key or token. Failures that may pass are retried."""

    artifacts = "/artifacts"

    def __init__(self, url: str, key: str, patience: float = 15, revive: Callable[[], str] | None = None) -> None:
        """`patience` is how many seconds to keep trying. `revive` restarts a server that is down, giving its URL."""
        self.patience = patience
        self._revive = revive
        self.on_outage: Callable[[FlashError], None] | None = None
        """Called once in each outage that lasts more than a moment."""
        try:
            self._http = httpx.Client(
                base_url=f"{url.rstrip('/')}/v1",
                headers={"Authorization": f"Bearer {key}", "User-Agent": f"flash/{__version__}"},
                timeout=httpx.Timeout(ANSWER_SECONDS, connect=CONNECT_SECONDS),
                trust_env=not is_loopback(url),  # No proxy can reach our loopback.
                verify=_authorities() if httpx.URL(url).scheme == "https" else True,
            )
        except (httpx.InvalidURL, UnicodeEncodeError) as error:
            raise FlashError(f"the server's URL or key is malformed: {error}") from None
        except ValueError as error:  # httpx hides the proxy's password.
            raise FlashError(f"the server's URL or a proxy variable cannot be used: {error}") from None
        if not key.isprintable() or key != key.rstrip():  # The error from sending it would quote it.
            raise FlashError("the server's URL or key is malformed: the key holds a line break or ends in a space")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    @property
    def url(self) -> str:
        return str(self._http.base_url).removesuffix("/v1/")

    @property
    def key(self) -> str:
        return self._http.headers["Authorization"].removeprefix("Bearer ")

    @property
    def is_nearby(self) -> bool:
        """Whether the server is on this machine."""
        return is_loopback(self.url)

    def call(self, method: str, path: str, repeatable: bool = True, **options: Any) -> Any:
        """The JSON that a route answers with. A request that is not `repeatable` is never sent twice."""
        response = self.request(method, path, repeatable, **options)
        return None if response.status_code == 204 else json_of(response)

    def upload(self, file: Path, digest: str) -> None:
        def send() -> None:
            with file.open("rb") as content:
                self._put(digest, content)

        self._with_retries(send)

    def download(self, digest: str, file: Path, path: str | None = None) -> None:
        """Resumes a download that breaks off, and checks the digest before `file` is replaced."""
        draft = file.with_name(f".{file.name}.part")
        outage = Outage(self.patience)
        furthest = 0

        def fetch() -> None:
            nonlocal furthest
            headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={out.tell()}-"} if out.tell() else {})
            with self._http.stream("GET", path or f"{self.artifacts}/{digest}", headers=headers) as response:
                if response.status_code == 416:  # It broke after the last byte.
                    return
                if checked(response).status_code != 206:
                    out.truncate(out.seek(0))
                for block in response.iter_bytes():
                    out.write(block)
                    if out.tell() > furthest:
                        furthest = out.tell()
                        outage.end()

        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as out:
                self._with_retries(fetch, outage=outage)
            if file_digest(draft) != digest:
                raise DamagedError(f"the stored copy of {file.name} is damaged: it does not match its digest")
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)

    @contextmanager
    def downloaded(self, digest: str, name: str) -> Iterator[Path]:
        """An artifact as a temporary file with that name."""
        with TemporaryDirectory(prefix="flash-") as folder:
            self.download(digest, Path(folder, name))
            yield Path(folder, name)

    def download_checkpoint(self, checkpoint: Checkpoint, folder: Path, names: Collection[str] | None = None) -> None:
        for name in names or checkpoint.files:
            self.download(checkpoint.files[name], folder / name)

    def _put(self, digest: str, content: Iterable[bytes], **options: Any) -> None:
        checked(self._http.put(f"{self.artifacts}/{digest}", content=content, **options))

    def request(self, method: str, path: str, repeatable: bool = True, **options: Any) -> httpx.Response:
        return self._with_retries(lambda: checked(self._http.request(method, path, **options)), repeatable)

    def _with_retries(self, action: Callable[[], T], repeatable: bool = True, outage: Outage | None = None) -> T:
        outage = outage or Outage(self.patience)
        while True:
            try:
                return action()
            except httpx.HTTPError as failure:
                self._wait_or_raise(failure, outage, repeatable)

    def _wait_or_raise(self, failure: httpx.HTTPError, outage: Outage, repeatable: bool = True) -> None:
        if isinstance(failure, httpx.ConnectError) and self._revive:
            self._http.base_url = httpx.URL(f"{self._revive()}/v1")
        error = error_of(failure, self.url)
        may_retry = _is_transient(failure, repeatable) and not isinstance(error, DiskFullError)
        if not may_retry or not outage.wait(_rate_limit_wait(failure)):
            raise error from failure
        if outage.tries == QUIET_TRIES and self.on_outage:
            self.on_outage(error)


def _authorities() -> ssl.SSLContext:
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise FlashError(f"SSL_CERT_FILE does not name a file of certificates: {error}") from None


def _is_transient(failure: httpx.HTTPError, repeatable: bool) -> bool:
    """A request that was never sent, or was refused by a rate limit, did nothing. So any may be tried again."""
    if isinstance(failure, httpx.HTTPStatusError):
        return failure.response.status_code == 429 or (repeatable and failure.response.is_server_error)
    if certificate_fault(failure):
        return False
    lost = isinstance(failure, httpx.NetworkError | httpx.TimeoutException | httpx.RemoteProtocolError)
    return isinstance(failure, httpx.ConnectError | httpx.ConnectTimeout) or (repeatable and lost)


def _rate_limit_wait(failure: httpx.HTTPError) -> float:
    if not isinstance(failure, httpx.HTTPStatusError) or failure.response.status_code != 429:
        return 0
    return retry_after(failure.response.headers, default=1)
