"""Amazon S3 and compatible servers. boto3 does what obstore cannot: profiles and unusual keys."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from graphmill.engine.errors import ConfigError
from graphmill.jobs.redaction import one_line
from graphmill.jobs.stores.base import Entry
from graphmill.jobs.stores.bucket import Bucket, UnusableName, entry_of, split_address

_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_PROFILE_FILES = {
    "AWS_CONFIG_FILE": "~/.aws/config",
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
}
_UNUSABLE_NAME = re.compile(r"(^|/)\.{0,2}/|(^|/)\.{1,2}$|[\x00-\x1f\x7f]")
# boto3 renews temporary credentials at the latest when they have this long left.
_CREDENTIALS_TTL = timedelta(minutes=10)


class S3Bucket(Bucket):
    """A bucket that finds its credentials, region and endpoint as the AWS command line does."""

    def __init__(self, location: str) -> None:
        self._endpoint = next(filter(None, map(os.environ.get, _ENDPOINT_VARIABLES)), None)
        options: dict[str, Any] = {}
        is_signed_in = bool(os.environ.get("AWS_ACCESS_KEY_ID")) or _is_set("AWS_SKIP_SIGNATURE")
        # Importing boto3 takes a while, and obstore reads the environment by itself.
        if not is_signed_in or _has_profiles():
            with _boto_errors_as(ConfigError, location):
                session = _session()
                options = {} if is_signed_in else _credentials(session, location)
                self._endpoint = self._endpoint or _configured_endpoint(session)
                if session.region_name:
                    options["region"] = session.region_name
        if self._endpoint:
            options["endpoint"] = self._endpoint
        super().__init__(location, **options)

    def _list_objects(self, folder: str, recursive: bool) -> dict[str, Entry]:
        try:
            return super()._list_objects(folder, recursive)
        except UnusableName:  # obstore gives up the whole listing for one such key
            with _boto_errors_as(OSError, self.locate(folder)):
                return dict(self._list_with_boto(folder, recursive))

    def _list_with_boto(self, folder: str, recursive: bool) -> Iterator[tuple[str, Entry]]:
        from botocore import UNSIGNED
        from botocore.config import Config

        config = Config(signature_version=UNSIGNED) if _is_set("AWS_SKIP_SIGNATURE") else None
        client = _session().client("s3", endpoint_url=self._endpoint, config=config)
        bucket, root = split_address(self.locate(""))
        pages = client.get_paginator("list_objects_v2").paginate(
            Bucket=bucket.partition("://")[2],
            Prefix=f"{root}{folder}/" if folder else root,
            **({} if recursive else {"Delimiter": "/"}),
        )
        for found in (found for page in pages for found in page.get("Contents", ())):
            name = found["Key"].removeprefix(root)
            if not _UNUSABLE_NAME.search(name):
                yield name.rstrip("/"), entry_of(found["Size"], found["ETag"])
            elif found["Size"]:
                message = "%r is left out, because its name is not a valid path; rename it"
                logging.getLogger(__name__).warning(message, self.locate(name))


def _has_profiles() -> bool:
    files = (os.environ.get(variable, default) for variable, default in _PROFILE_FILES.items())
    return any(Path(os.path.expandvars(file)).expanduser().exists() for file in files)


def _credentials(session: Any, location: str) -> dict[str, Any]:
    from obstore.auth.boto3 import Boto3CredentialProvider

    if session.get_credentials() is not None:
        return {"credential_provider": Boto3CredentialProvider(session, ttl=_CREDENTIALS_TTL)}
    if _is_set("AWS_EC2_METADATA_DISABLED"):
        raise ConfigError(
            f"{location}: no AWS credentials; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY"
        )
    return {}  # boto3 asks for an instance's role only once, and obstore is more patient


def _configured_endpoint(session: Any) -> str | None:
    """The profile's endpoint, if it has one. It may be a private address at Amazon."""
    from botocore import UNSIGNED
    from botocore.config import Config

    configured, usual = (
        session.client("s3", config=Config(signature_version=UNSIGNED, **more)).meta.endpoint_url
        for more in ({}, {"ignore_configured_endpoint_urls": True})
    )
    return None if configured == usual else str(configured)


def _session() -> Any:
    import boto3

    return boto3.Session(region_name=os.environ.get("AWS_REGION"))  # boto3 ignores this variable


def _is_set(switch: str) -> bool:
    return os.environ.get(switch, "").lower() in ("1", "true", "on", "yes", "y")


@contextmanager
def _boto_errors_as(kind: type[Exception], address: str) -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise kind(f"{address}: {one_line(str(error))}") from None
