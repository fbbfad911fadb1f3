"""S3, Google Cloud Storage and Azure, through obstore. Credentials come from the environment."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from obstore import exceptions
from obstore.store import from_url

from graphmill.engine.errors import ConfigError
from graphmill.jobs.redaction import redact
from graphmill.jobs.stores.base import Entry, Store, folders_above

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import RetryConfig

# Ride out a minute or two away, and notice the store's return well within a claim's life.
_RETRY: RetryConfig = {
    "max_retries": 1000,
    "retry_timeout": timedelta(seconds=90),
    "backoff": {"max_backoff": timedelta(seconds=2)},
}
_ENDPOINTS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT", "AZURE_STORAGE_ENDPOINT")
_MISSING = (FileNotFoundError, exceptions.NotFoundError)
_PRESENT = (exceptions.AlreadyExistsError, exceptions.PreconditionError)
_VERDICT = re.compile(r"Object at location .* (not found|already exists): ")


class Bucket(Store):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        # The default allows 30 s for a whole download, however large.
        client: Any = {"timeout": "1h", "read_timeout": "60s"}
        if any(os.environ.get(name, "").startswith("http://") for name in _ENDPOINTS):
            client["allow_http"] = True
        try:
            url = quote(location, safe=":/@")
            self._store = from_url(url, client_options=client, retry_config=_RETRY)
        except (exceptions.BaseError, ValueError) as error:
            raise ConfigError(f"{location}: {_brief(error)}") from None

    def list(self, folder: str = "", recursive: bool = True) -> dict[str, Entry]:
        with self._faults(folder):
            if recursive:
                objects = self._store.list(folder or None).collect()
            else:
                objects = self._store.list_with_delimiter(folder or None)["objects"]
        entries = {meta["path"]: _entry(meta) for meta in objects}
        # Consoles mark a folder with an empty object, which obstore lists as a file of that name.
        markers = {folder for name in entries for folder in folders_above(name)} | {""}
        empty = [name for name, e in entries.items() if not e.size_bytes and name not in markers]
        found = self.each(self.stat, empty)
        markers.update(name for name, entry in zip(empty, found, strict=True) if not entry)
        return {name: entry for name, entry in entries.items() if name not in markers}

    def stat(self, name: str) -> Entry | None:
        with suppress(FileNotFoundError), self._faults(name):
            return _entry(self._store.head(name))
        return None

    def fetch(self, name: str, scratch: Path) -> Path:
        path = scratch / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file, self._faults(name):
            for chunk in self._store.get(name).stream():
                file.write(chunk)
        return path

    def read(self, name: str) -> bytes:
        with self._faults(name):
            return self._store.get(name).bytes().to_bytes()

    def create(self, name: str, content: bytes) -> bool:
        try:
            with self._faults(name):
                self._store.put(name, content, mode="create")
        except FileExistsError:
            with suppress(FileNotFoundError):
                return self.read(name) == content  # ours, if only the answer was lost
            return False
        return True

    def put(self, name: str, file: Path, *, move: bool = False) -> None:
        with self._faults(name):
            # A bucket takes 10,000 parts at most.
            part_bytes = max(16 << 20, file.stat().st_size // 9000)
            self._store.put(name, file, chunk_size=part_bytes, max_concurrency=4)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), self._faults(name):
            self._store.delete(name)

    @contextmanager
    def _faults(self, name: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, FileNotFoundError, ValueError) as error:
            # An answer that follows retries comes as a generic error, and only its text tells.
            told = _VERDICT.search(str(error))
            verdict = told and told[1]
            if isinstance(error, _MISSING) or verdict == "not found":
                raise FileNotFoundError(f"{self.locate(name)} does not exist") from None
            if isinstance(error, _PRESENT) or verdict == "already exists":
                raise FileExistsError(f"{self.locate(name)} exists") from None
            raise OSError(f"{self.locate(name)}: {_brief(error)}") from None


def _entry(meta: ObjectMeta) -> Entry:
    tag = (meta["e_tag"] or meta["last_modified"].isoformat()).strip('"')
    return Entry(meta["size"], f"{meta['size']:x}-{tag}")


def _brief(error: Exception) -> str:
    return " ".join(redact(str(error).partition("Debug source:")[0]).split())[:400]
