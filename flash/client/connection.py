"""HTTP to the plane: the key, retries, errors, and files that are checked by their digest."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

import httpx
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_exponential

from flash import __version__
from flash.core.errors import ConflictError, FlashError, InputError, NotFoundError, RefusedError
from flash.core.ids import file_digest
from flash.core.wire import Checkpoint

T = TypeVar("T")


class UnreachableError(FlashError):
    """The plane did not answer in time."""


class _ServerFaultError(Exception):
    pass


_ERRORS = {401: RefusedError, 404: NotFoundError, 409: ConflictError, 413: InputError, 422: InputError}


class Connection:
    artifacts = "/artifacts"

    def __init__(self, url: str, key: str, patience: float = 15, revive: Callable[[], str] | None = None) -> None:
        """`patience` is how long to keep trying, in seconds. `revive` restarts a plane that is down, giving its URL."""
        self._patience, self._revive = patience, revive
        try:
            self._http = httpx.Client(
                base_url=f"{url.rstrip('/')}/v1",
                headers={"Authorization": f"Bearer {key}", "User-Agent": f"flash/{__version__}"},
                timeout=httpx.Timeout(120, connect=10),
                trust_env=httpx.URL(url).host not in ("127.0.0.1", "localhost"),  # No proxy can reach our loopback.
            )
        except (httpx.InvalidURL, UnicodeEncodeError) as error:
            raise FlashError(f"the plane's URL or key is malformed: {error}") from None

    def call(self, method: str, path: str, repeatable: bool = True, **options: Any) -> Any:
        return self._persist(lambda: _checked(self._http.request(method, path, **options)).json(), repeatable)

    def upload(self, file: Path, digest: str) -> None:
        def send() -> None:
            with file.open("rb") as content:
                _checked(self._http.put(f"{self.artifacts}/{digest}", content=content))

        self._persist(send)

    def download(self, digest: str, file: Path, path: str | None = None) -> None:
        def fetch() -> None:
            with self._http.stream("GET", path or f"{self.artifacts}/{digest}") as response, draft.open("wb") as out:
                out.writelines(_checked(response).iter_bytes())

        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f".{file.name}.part")
        try:
            self._persist(fetch)
            if file_digest(draft) != digest:
                raise FlashError(f"the stored copy of {file.name} is damaged: it does not match its digest")
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)

    def download_checkpoint(self, checkpoint: Checkpoint, folder: Path, names: Collection[str] | None = None) -> None:
        for name in names or checkpoint.files:
            self.download(checkpoint.files[name], folder / name)

    def _persist(self, action: Callable[[], T], repeatable: bool = True) -> T:
        def passing(error: BaseException) -> bool:
            if isinstance(error, httpx.ConnectError):  # Nothing was sent, so even a submission may be tried again.
                if self._revive:
                    self._http.base_url = httpx.URL(f"{self._revive()}/v1")
                return True
            lost = isinstance(error, httpx.NetworkError | httpx.TimeoutException | httpx.RemoteProtocolError)
            return repeatable and (lost or isinstance(error, _ServerFaultError))

        waits, limit = wait_exponential(multiplier=0.1, max=2), stop_after_delay(self._patience)
        try:
            return Retrying(retry=retry_if_exception(passing), wait=waits, stop=limit, reraise=True)(action)
        except (httpx.TransportError, _ServerFaultError) as error:
            raise UnreachableError(f"the control plane at {self._http.base_url} did not answer: {error}") from error


def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    response.read()
    try:
        detail = response.json()["detail"]
    except (ValueError, KeyError, TypeError):
        detail = f"{response.url} answered {response.status_code} {response.reason_phrase}"
    raise (_ServerFaultError if response.is_server_error else _ERRORS.get(response.status_code, FlashError))(detail)
