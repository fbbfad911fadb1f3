"""A repository on the Hugging Face Hub, as a source: `hf://[TYPE/]OWNER/REPO[@REVISION][/PATH]`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from posixpath import join
from typing import Any
from urllib.parse import quote

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    parse_hf_uri,
)
from huggingface_hub.errors import (
    HfHubHTTPError,
    HfUriError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
)

from graphmill.engine.errors import ConfigError
from graphmill.jobs.redaction import one_line
from graphmill.jobs.stores.base import Entry, Readable

SILENCE_S = 15.0
"""How long a request may go unanswered. The Hub's client then sends it again, five times."""


class Hub(Readable):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        expected = "expected hf://[datasets/]OWNER/REPO[@REVISION][/PATH]"
        try:
            uri = parse_hf_uri(location)
        except HfUriError:
            raise ConfigError(f"{location}: {expected}") from None
        if uri.is_bucket:
            raise ConfigError(f"{location}: only repositories can be read; {expected}")
        self._folder = uri.path_in_repo
        self._repository: dict[str, Any] = {
            "repo_id": uri.id,
            "repo_type": uri.type,
            "revision": uri.revision or constants.DEFAULT_REVISION,
        }

    def list(self, folder: str = "", recursive: bool = True) -> dict[str, Entry]:
        with suppress(FileNotFoundError), self._errors(folder):
            return {
                # The stamp is what the Hub also sends as the file's ETag, where `stat` finds it.
                file["path"].removeprefix(self._folder).lstrip("/"): Entry(
                    file["size"], (file.get("lfs") or file)["oid"]
                )
                for file in self._tree(join(self._folder, folder).strip("/"), recursive)
                if file["type"] == "file"
            }
        return {}

    def stat(self, name: str) -> Entry | None:
        """Ask for the file's headers. Unlike listings, those do not use up the API's rate limit."""
        url = hf_hub_url(filename=join(self._folder, name), **self._repository)
        with suppress(FileNotFoundError), self._errors(name):
            found = get_hf_file_metadata(url, timeout=SILENCE_S, retry_on_errors=True)
            if found.size is None or not found.etag:
                raise OSError("the server's answer lacks the file's size or ETag")
            return Entry(found.size, found.etag)
        return None

    def fetch(self, name: str, scratch: Path) -> Path:
        # Not into the user's cache, which would grow without limit on a worker.
        with self._errors(name):
            download = hf_hub_download(
                filename=join(self._folder, name), local_dir=scratch / ".hub", **self._repository
            )
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        return Path(download).replace(scratch / name)

    def _tree(self, folder: str, recursive: bool) -> Iterator[dict[str, Any]]:
        """List a folder as `HfApi.list_repo_tree` does, which cannot be given a timeout."""
        repo_id, repo_type, revision = self._repository.values()
        path = f"{quote(revision, safe='')}/{quote(folder, safe='')}".rstrip("/")
        url = f"{constants.ENDPOINT}/api/{repo_type}s/{repo_id}/tree/{path}?recursive={recursive}"
        while url:
            page = http_backoff("GET", url, headers=build_hf_headers(), timeout=SILENCE_S)
            hf_raise_for_status(page)
            yield from page.json()
            url = page.links.get("next", {}).get("url", "")

    @contextmanager
    def _errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the errors of the Hub and of its HTTP client share no base
            if getattr(error, "errno", None):  # from the local disk
                raise
            if _is_missing_file(error):
                raise FileNotFoundError(f"{self.locate(name)} does not exist") from None
            raise OSError(f"{self.locate(name)}: {one_line(str(error))}") from None


def _is_missing_file(error: Exception) -> bool:
    """Go by the status, because mirrors of the Hub do not send its error codes."""
    return (
        isinstance(error, HfHubHTTPError)
        and error.response.status_code == 404
        and not isinstance(error, RepositoryNotFoundError | RevisionNotFoundError)
    )
