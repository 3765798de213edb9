"""Artifacts in an S3 bucket. Credentials, region and endpoint come from AWS's usual variables and files."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from itertools import chain
from urllib.request import getproxies

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from flash.core.errors import DiskFullError, NotFoundError, StorageError
from flash.server.storage.object_store import BLOCK_BYTES, ArtifactStore

# An upload holds one part in memory. S3 takes 10,000 of them.
PART_BYTES = 16 * 2**20


# boto3 and not fsspec: a multipart upload that is completed only once its digest matches is atomic, with no copy.
class S3Store(ArtifactStore):
    """Files in a bucket, under the URL's folder."""

    def __init__(self, url: str) -> None:
        self._bucket, _, folder = url.removeprefix("s3://").partition("/")
        self._prefix = f"{folder.strip('/')}/".lstrip("/")
        timeouts = {"connect_timeout": 5, "read_timeout": 120, "retries": {"mode": "standard", "max_attempts": 2}}
        # Flash checks SHA-256 itself, and not every S3 server knows AWS's newer checksums.
        checksums = {"request_checksum_calculation": "when_required", "response_checksum_validation": "when_required"}
        # Boto does not speak SOCKS, and would take such a proxy's scheme for a host's name.
        is_socks = any(getproxies().get(scheme, "").startswith("socks") for scheme in ("http", "https"))
        config = Config(max_pool_connections=50, proxies={} if is_socks else None, **timeouts, **checksums)
        with _explained():
            self._s3 = boto3.Session().client("s3", config=config)

    def size(self, digest: str) -> int | None:
        with suppress(NotFoundError), _explained(digest):
            return self._s3.head_object(**self._location(digest))["ContentLength"]
        return None

    def read(self, digest: str, start: int = 0) -> Generator[bytes, None, None]:
        asked = self._location(digest) | ({"Range": f"bytes={start}-"} if start else {})
        with _explained(digest), closing(self._s3.get_object(**asked)["Body"]) as body:
            yield from body.iter_chunks(BLOCK_BYTES)

    def delete(self, digest: str) -> None:
        with _explained():
            self._s3.delete_object(**self._location(digest))

    def clear_drafts(self, before: datetime) -> None:
        with _explained():
            for page in self._s3.get_paginator("list_multipart_uploads").paginate(Bucket=self._bucket):
                for one in page.get("Uploads", []):
                    is_ours = one["Key"] == self._location(one["Key"][-64:])["Key"]
                    if is_ours and one.get("Initiated", before) < before:
                        self._s3.abort_multipart_upload(Bucket=self._bucket, Key=one["Key"], UploadId=one["UploadId"])

    def check(self) -> None:
        with _explained():
            self._s3.head_bucket(Bucket=self._bucket)

    def _publish(self, digest: str, blocks: Iterator[bytes]) -> None:
        location = self._location(digest)
        parts = _parts(blocks)
        with _explained():
            first = next(parts)
            if len(first) < PART_BYTES:
                self._s3.put_object(**location, Body=first)
                return
            upload = location | {"UploadId": self._s3.create_multipart_upload(**location)["UploadId"]}
            try:
                sent = []
                for number, part in enumerate(filter(None, chain([first], parts)), 1):
                    answer = self._s3.upload_part(**upload, PartNumber=number, Body=part)
                    sent.append({"PartNumber": number, "ETag": answer["ETag"]})
                self._s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": sent})
            except BaseException:
                with suppress(BotoCoreError, ClientError):
                    self._s3.abort_multipart_upload(**upload)
                raise

    def _location(self, digest: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": f"{self._prefix}{digest[:2]}/{digest}"}


def _parts(blocks: Iterator[bytes]) -> Iterator[bytearray]:
    """Of one size, as some servers demand, but for the last: that is shorter, and comes once `blocks` has ended."""
    part = bytearray()
    for block in blocks:
        part += block
        while len(part) >= PART_BYTES:
            rest = part[PART_BYTES:]
            del part[PART_BYTES:]
            yield part
            part = rest
    yield part


@contextmanager
def _explained(digest: str | None = None) -> Iterator[None]:
    try:
        yield
    except (BotoCoreError, ClientError) as error:
        code = error.response.get("Error", {}).get("Code") if isinstance(error, ClientError) else None
        if digest and code in ("404", "NoSuchKey"):
            raise NotFoundError(f"there is no artifact {digest}") from None
        if isinstance(error, ClientError) and error.response.get("ResponseMetadata", {}).get("HTTPStatusCode") == 507:
            raise DiskFullError("the artifact store ran out of space; `flash runs delete` frees some") from error
        # Botocore's own words name the bucket and the endpoint, which are for the operator's log alone.
        raise StorageError(f"the artifact store cannot be written or read: {code or type(error).__name__}") from error
