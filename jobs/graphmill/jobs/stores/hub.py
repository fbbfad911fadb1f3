"""A Hugging Face model repository, as a source: `hf://OWNER/REPO[@REVISION][/FOLDER]`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from posixpath import dirname, join
from urllib.parse import unquote

from huggingface_hub import HfApi
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.hf_api import RepoFile

from graphmill.engine.errors import ConfigError
from graphmill.jobs.redaction import redact
from graphmill.jobs.stores.base import Entry, Readable


class Hub(Readable):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        owner, _, rest = location.removeprefix("hf://").partition("/")
        repository, _, self._folder = rest.partition("/")
        repository, _, revision = repository.partition("@")
        if not owner or not repository:
            raise ConfigError(f"{location}: expected hf://OWNER/REPO[@REVISION][/PATH]")
        self._repository = f"{owner}/{repository}"
        self._revision = unquote(revision) or None
        self._api = HfApi()

    def list(self, folder: str = "", recursive: bool = True) -> dict[str, Entry]:
        path = join(self._folder, folder).strip("/") or None
        with suppress(FileNotFoundError), self._faults(folder):
            tree = self._api.list_repo_tree(
                self._repository, path, recursive=recursive, revision=self._revision
            )
            return {
                file.path.removeprefix(self._folder).lstrip("/"): Entry(file.size, file.blob_id)
                for file in tree
                if isinstance(file, RepoFile)
            }
        return {}

    def stat(self, name: str) -> Entry | None:
        return self.list(dirname(name), recursive=False).get(name)  # mirrors serve listings too

    def fetch(self, name: str, scratch: Path) -> Path:
        # Not into the user's cache, which would grow without limit on a worker.
        with self._faults(name):
            download = self._api.hf_hub_download(
                self._repository,
                join(self._folder, name),
                revision=self._revision,
                local_dir=scratch / ".hub",
            )
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        return Path(download).replace(scratch / name)

    @contextmanager
    def _faults(self, name: str) -> Iterator[None]:
        try:
            yield
        except RemoteEntryNotFoundError:
            raise FileNotFoundError(f"{self.locate(name)} does not exist") from None
        except Exception as error:  # those of the hub and of its HTTP client share no base
            if getattr(error, "errno", None):  # the local disk's
                raise
            reason = " ".join(redact(str(error)).split())[:400]
            raise OSError(f"{self.locate(name)}: {reason}") from None
