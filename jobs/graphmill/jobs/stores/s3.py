"""Amazon S3 and compatible servers. boto3 does what obstore cannot: profiles and unusual keys."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from graphmill.engine.errors import ConfigError
from graphmill.jobs.redaction import one_line
from graphmill.jobs.stores.base import Entry
from graphmill.jobs.stores.bucket import Bucket, UnusableName, entry_of, split_address

_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_UNUSABLE_NAME = re.compile(r"(^|/)\.{0,2}/|(^|/)\.{1,2}$|[\x00-\x1f\x7f]")
# boto3 renews temporary credentials at the latest when they have this long left.
_CREDENTIALS_TTL = timedelta(minutes=10)


class S3Bucket(Bucket):
    """A bucket that finds its credentials, region and endpoint as the AWS command line does."""

    def __init__(self, location: str) -> None:
        self._endpoint = next(filter(None, map(os.environ.get, _ENDPOINT_VARIABLES)), None)
        options: dict[str, Any] = {}
        # Importing boto3 takes a while, and obstore handles these two cases by itself.
        if not (os.environ.get("AWS_ACCESS_KEY_ID") or _is_set("AWS_SKIP_SIGNATURE")):
            with _boto_errors_as(ConfigError, location):
                options = self._profile_options(location)
        if self._endpoint:
            options["endpoint"] = self._endpoint
        super().__init__(location, **options)

    def _profile_options(self, location: str) -> dict[str, Any]:
        from obstore.auth.boto3 import Boto3CredentialProvider

        session = _session()
        if session.get_credentials() is None:
            if _is_set("AWS_EC2_METADATA_DISABLED"):
                raise ConfigError(
                    f"{location}: no AWS credentials; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
                    "AWS_SECRET_ACCESS_KEY"
                )
            return {}  # boto3 asks for an instance's role only once, and obstore is more patient
        if not self._endpoint:
            endpoint = session.client("s3").meta.endpoint_url
            self._endpoint = None if endpoint.endswith(".amazonaws.com") else endpoint
        return {"credential_provider": Boto3CredentialProvider(session, ttl=_CREDENTIALS_TTL)}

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
