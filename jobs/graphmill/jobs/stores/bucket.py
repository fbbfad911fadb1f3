"""An object store, through obstore: Azure, and most of what S3 and Google Cloud Storage need."""

from __future__ import annotations

import os
import re
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar
from urllib.parse import quote

from obstore import exceptions
from obstore.store import from_url

from graphmill.engine.errors import ConfigError
from graphmill.jobs.redaction import one_line
from graphmill.jobs.stores.base import Entry, Readable, Store, folders_above

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta
    from obstore.store import ObjectStore

OUTAGE_S = 90.0
"""How long a request is repeated while the server is out of reach or failing."""
SILENCE_S = 20.0
"""How long a request may go unanswered before it is sent again. Shorter than a claim's life."""
PART_UPLOAD_S = 900.0
"""How long one part of a large upload may take."""

_SMALL_BYTES = 64 << 10
_PART_BYTES = 8 << 20
_MAX_PARTS = 9000  # S3 allows 10,000
_MAX_COPY_BYTES = 5 * 10**9  # of one copy on the server
_MARK_KEY = "graphmill"
_MISSING = (FileNotFoundError, exceptions.NotFoundError)
_PRESENT = (exceptions.AlreadyExistsError, exceptions.PreconditionError)
# obstore raises one generic error for a broken connection, and for any answer that follows a
# retry. Only its text tells them apart.
_ANSWER = re.compile(r"Object at location .* (not found|already exists): ")
_BROKEN_CONNECTION = "HTTP error: "

_Answer = TypeVar("_Answer")


class UnusableName(OSError):
    """The bucket holds a key that obstore cannot address, such as one with `//` in it."""


class Bucket(Store):
    """A bucket, or a folder in one. obstore takes the credentials from the environment."""

    def __init__(self, location: str, **options: Any) -> None:
        super().__init__(location)
        self._options = options
        self._store = self._connect(location, timeout=86400, read_timeout=SILENCE_S)
        self._probe_lock = threading.Lock()
        self._probed = False

    def list(self, folder: str = "", recursive: bool = True) -> dict[str, Entry]:
        entries = self._list_objects(folder, recursive)
        # Consoles mark a folder with an empty object, which obstore lists as a file of that name.
        markers = {folder for name in entries for folder in folders_above(name)} | {""}
        empty = [name for name, e in entries.items() if not e.size_bytes and name not in markers]
        found = self.each(self.stat, empty)
        markers.update(name for name, entry in zip(empty, found, strict=True) if not entry)
        return {name: entry for name, entry in entries.items() if name not in markers}

    def stat(self, name: str) -> Entry | None:
        with suppress(FileNotFoundError):
            return _entry(self._request(name, lambda: self._store.head(name)))
        return None

    def fetch(self, name: str, scratch: Path) -> Path:
        path = scratch / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            self._download(name, file)
        return path

    def read(self, name: str) -> bytes:
        return self._request(name, lambda: self._store.get(name).bytes().to_bytes())

    def create(self, name: str, content: bytes) -> bool:
        self._require_conditional_writes()
        for _ in range(5):
            if self._put_if_absent(name, content):
                return True
            # The file may be our own, written by a request whose answer was lost. It may also be
            # missing: S3 refuses a write that overlaps another, even if that one then fails.
            with suppress(FileNotFoundError):
                return self.read(name) == content
        return False

    def put(self, name: str, file: Path, *, move: bool = False, mark: str = "") -> None:
        size_bytes = file.stat().st_size
        store = self._store_to_upload(size_bytes)
        options: dict[str, Any] = {
            "chunk_size": max(_PART_BYTES, size_bytes // _MAX_PARTS),
            "max_concurrency": 4,
            "attributes": {_MARK_KEY: mark} if mark else None,
        }
        self._request(name, lambda: store.put(name, file, **options))

    def mark(self, name: str) -> str:
        with suppress(FileNotFoundError):
            headers = self._request(name, lambda: self._store.get(name, options={"head": True}))
            return headers.attributes.get(_MARK_KEY, "")
        return ""

    def copy_from(self, other: Readable, name: str, new_name: str) -> None:
        """Have the server make the copy, if both files are in one bucket."""
        bucket, key = split_address(other.locate(name))
        own_bucket, new_key = split_address(self.locate(new_name))
        entry = other.stat(name) if bucket == own_bucket else None
        if entry and entry.size_bytes <= _MAX_COPY_BYTES:
            self._request(new_name, lambda: self._whole_bucket.copy(key, new_key))
        else:
            super().copy_from(other, name, new_name)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._request(name, lambda: self._store.delete(name))

    def _connect(self, location: str, **timeouts_s: float) -> ObjectStore:
        endpoint = self._options.get("endpoint") or self._options.get("base_url")
        endpoint = endpoint or os.environ.get("AZURE_STORAGE_ENDPOINT", "")
        client: Any = {name: timedelta(seconds=seconds) for name, seconds in timeouts_s.items()}
        if endpoint.startswith("http://"):
            client["allow_http"] = True
        retry: Any = {
            "max_retries": 1000,
            "retry_timeout": timedelta(seconds=OUTAGE_S),
            "backoff": {"max_backoff": timedelta(seconds=2)},  # notice the server's return soon
        }
        url = quote(location, safe=":/@")
        try:
            return from_url(url, client_options=client, retry_config=retry, **self._options)
        except (exceptions.BaseError, ValueError) as error:
            raise ConfigError(f"{self.location}: {_reason(error)}") from None

    def _store_to_upload(self, size_bytes: int) -> ObjectStore:
        return self._store if size_bytes <= _SMALL_BYTES else self._patient_store

    @cached_property
    def _patient_store(self) -> ObjectStore:
        """A client without a read timeout, because that one also runs while a request is sent."""
        return self._connect(self.location, timeout=PART_UPLOAD_S)

    @cached_property
    def _whole_bucket(self) -> ObjectStore:
        return self._connect(split_address(self.location)[0], timeout=PART_UPLOAD_S)

    def _list_objects(self, folder: str, recursive: bool) -> dict[str, Entry]:
        def request() -> dict[str, Entry]:
            if recursive:
                objects = self._store.list(folder or None).collect()
            else:
                objects = self._store.list_with_delimiter(folder or None)["objects"]
            return {meta["path"]: _entry(meta) for meta in objects}

        return self._request(folder, request)

    def _download(self, name: str, file: BinaryIO) -> None:
        """Write the object to `file`. Resume after a broken connection, while there is progress."""
        same_version: GetOptions = {}

        def download_rest() -> None:
            rest: Any = {"range": {"offset": file.tell()}} if file.tell() else {}
            response = self._store.get(name, options=same_version | rest)
            same_version["if_match"] = response.meta["e_tag"]
            file.writelines(response.stream(min_chunk_size=1 << 20))

        while True:
            start = file.tell()
            try:
                return self._request(name, download_rest)
            except FileExistsError:  # the precondition failed
                raise OSError(f"{self.locate(name)} changed while it was read") from None
            except ConnectionError:
                if file.tell() == start:
                    raise

    def _put_if_absent(self, name: str, content: bytes) -> bool:
        store = self._store_to_upload(len(content))
        try:
            self._request(name, lambda: store.put(name, content, mode="create"))
        except FileExistsError:
            return False
        return True

    def _require_conditional_writes(self) -> None:
        """Check, once, that the server refuses to create a file that exists. Some ignore that."""
        with self._probe_lock:
            if self._probed:
                return
            name = f".graphmill-probe-{uuid.uuid4().hex}"
            overwritten = self._put_if_absent(name, b"1") and self._put_if_absent(name, b"2")
            self.delete(name)
            if overwritten:
                raise OSError(
                    f"the server of {self.location} ignores conditional writes (If-None-Match), "
                    "so it cannot hold a job's state"
                )
            self._probed = True

    def _request(self, name: str, send: Callable[[], _Answer]) -> _Answer:
        """Call `send`, again if the connection breaks, and turn obstore's errors into OSError.

        obstore retries most faults itself, but not a conditional write, a deletion or a listing
        whose answer was cut off. All of our requests are safe to repeat.
        """
        deadline, pause_s = time.monotonic() + OUTAGE_S, 0.05
        while True:
            try:
                return send()
            except (exceptions.BaseError, FileNotFoundError, ValueError) as error:
                fault = _os_error(self.locate(name), error)
            if not isinstance(fault, ConnectionError) or time.monotonic() > deadline:
                raise fault
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, 2)


def split_address(address: str) -> tuple[str, str]:
    """Split `s3://bucket/a/b` into `s3://bucket` and `a/b`."""
    parts = address.split("/")
    return "/".join(parts[:3]), "/".join(parts[3:])


def entry_of(size_bytes: int, etag: str) -> Entry:
    etag = etag.strip('"')  # Azure quotes it in some answers and not in others
    return Entry(size_bytes, f"{size_bytes:x}-{etag}")


def _entry(meta: ObjectMeta) -> Entry:
    return entry_of(meta["size"], meta["e_tag"] or meta["last_modified"].isoformat())


def _os_error(address: str, error: Exception) -> OSError:
    answer = found[1] if (found := _ANSWER.search(str(error))) else None
    if isinstance(error, _MISSING) or answer == "not found":
        return FileNotFoundError(f"{address} does not exist")
    if isinstance(error, _PRESENT) or answer == "already exists":
        return FileExistsError(f"{address} exists")
    if isinstance(error, exceptions.InvalidPathError):
        return UnusableName(f"{address}: {_reason(error)}; rename or remove that object")
    kind = ConnectionError if _BROKEN_CONNECTION in str(error) else OSError
    return kind(f"{address}: {_reason(error)}")


def _reason(error: Exception) -> str:
    return one_line(str(error).partition("Debug source:")[0])
