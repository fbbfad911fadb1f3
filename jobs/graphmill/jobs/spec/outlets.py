"""Where a run's metrics go. Cheap to import, since every job file may name it."""

import re
from urllib.parse import urlsplit

from pydantic import field_validator

from graphmill.engine.settings import Options


def split_address(address: str) -> tuple[str, int]:
    """The host and port of `[HOST:]PORT`. Without a host it is loopback."""
    match = re.fullmatch(r"(?:(?:\[([^\]]+)\]|([\w.-]*)):)?([0-9]{1,5})", address)
    if not match or int(match[3]) > 65535:
        raise ValueError("expected PORT or HOST:PORT, such as 9464 or 0.0.0.0:9464")
    return match[1] or match[2] or "127.0.0.1", int(match[3])


class Outlets(Options):
    """Where a run's metrics go."""

    file: str | None = None
    """A local text file, as node_exporter's textfile collector reads."""
    pushgateway: str | None = None
    """A Pushgateway's URL."""
    listen: str | None = None
    """`[HOST:]PORT` at which to serve them during the run."""

    @field_validator("file")
    @classmethod
    def _local(cls, file: str | None) -> str | None:
        if file and "://" in file:
            raise ValueError("expected a local file")
        return file

    @field_validator("pushgateway")
    @classmethod
    def _http(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("expected a URL such as http://localhost:9091")
        return parts.geturl()

    @field_validator("listen")
    @classmethod
    def _address(cls, address: str | None) -> str | None:
        if address is not None:
            split_address(address)
        return address
