"""Where a run's metrics and report go. Cheap to import, since every job file may name them."""

import re
from posixpath import splitext
from urllib.parse import quote, unquote, urlsplit

from pydantic import ConfigDict, Field, field_validator

from graphmill.engine.settings import Options


def format_of(file: str) -> str:
    suffix = splitext(file)[1].lower().removeprefix(".")
    return "html" if suffix == "htm" else suffix


def check_file(file: str) -> str:
    if format_of(file) not in ("html", "json", "csv"):
        raise ValueError("expected a name that ends in .html, .json or .csv")
    return file


def split_address(address: str) -> tuple[str, int]:
    """The host and port of `[HOST:]PORT`. Without a host it is loopback."""
    match = re.fullmatch(r"(?:(?:\[([^\]]+)\]|([\w.-]*)):)?([0-9]{1,5})", address)
    if not match or int(match[3]) > 65535:
        raise ValueError("expected PORT or HOST:PORT, such as 9464 or 0.0.0.0:9464")
    return match[1] or match[2] or "127.0.0.1", int(match[3])


def without_login(url: str) -> str:
    return re.sub(r"(?<=://).*@", "", url, flags=re.DOTALL)


class Outlets(Options):
    """Where a run's metrics go."""

    model_config = ConfigDict(hide_input_in_errors=True)  # a URL may hold a password

    file: str | None = None
    """A local text file to replace at the end, as for node_exporter's textfile collector."""
    pushgateway: str | None = Field(default=None, repr=False)
    """A Pushgateway's URL, which may hold `user:password@`. The push at the end is grouped by
    `job="graphmill"` and `fleet`."""
    listen: str | None = None
    """`[HOST:]PORT` at which to serve `/metrics` during the run; without a host, on loopback."""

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
        url = url if re.match(r"\w+://", url) else f"http://{url}"
        # People type passwords as they are, with characters that would end a URL's host.
        login, at, _ = url.partition("://")[2].rpartition("@")
        parts = urlsplit(without_login(url))
        is_host = re.fullmatch(r"(\[.+\]|[^:]+)(:[0-9]+)?", parts.netloc)
        if parts.scheme not in ("http", "https") or not is_host or parts.port == 0:
            raise ValueError("expected a URL such as http://localhost:9091")
        return parts._replace(netloc=quote(unquote(login), safe=":") + at + parts.netloc).geturl()

    @field_validator("listen")
    @classmethod
    def _address(cls, address: str | None) -> str | None:
        if address is not None:
            split_address(address)
        return address
