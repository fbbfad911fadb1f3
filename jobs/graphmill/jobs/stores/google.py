"""Google Cloud Storage. google-auth reads the kinds of credentials that obstore cannot."""

import json
import os
import warnings
from collections.abc import Callable
from datetime import UTC
from pathlib import Path
from typing import Any

from graphmill.engine.errors import ConfigError
from graphmill.jobs.redaction import one_line
from graphmill.jobs.stores.bucket import Bucket

_READ_BY_OBSTORE = ("service_account", "authorized_user")
_OBSTORE_VARIABLES = ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_BEARER_TOKEN", "GOOGLE_SKIP_SIGNATURE")
_GCLOUD_FILE = "~/.config/gcloud/application_default_credentials.json"
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


class GoogleBucket(Bucket):
    """A bucket that also accepts federated (`external_account`) and impersonated identities."""

    def __init__(self, location: str) -> None:
        named = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
        file, options = Path(named or _GCLOUD_FILE).expanduser(), dict[str, Any]()
        if endpoint := os.environ.get("GOOGLE_BASE_URL"):
            options["base_url"] = endpoint
        is_overridden = any(name.startswith(_OBSTORE_VARIABLES) for name in os.environ)
        if not is_overridden and (named or file.is_file()):
            try:
                if json.loads(file.read_bytes()).get("type") not in _READ_BY_OBSTORE:
                    options["credential_provider"] = _token_source(file)
            except Exception as error:  # google-auth's errors share no narrower base
                raise ConfigError(f"{location}: {file}: {one_line(str(error))}") from None
        super().__init__(location, **options)


def _token_source(file: Path) -> Callable[[], dict[str, Any]]:
    """Return a function that fetches a new access token. obstore calls it when one expires."""
    import google.auth
    from google.auth.transport.requests import Request

    # It warns of untrusted files, but this one is the user's own. Given the scope here, it
    # would also look up the project, which needs a further permission.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        load: Any = google.auth.load_credentials_from_file
        credentials = load(str(file))[0]
    if getattr(credentials, "requires_scopes", False):
        credentials = credentials.with_scopes([_SCOPE])

    def fetch_token() -> dict[str, Any]:
        try:
            credentials.refresh(Request())
        except google.auth.exceptions.GoogleAuthError as error:
            raise OSError(f"{file}: {one_line(str(error))}") from None
        expiry = credentials.expiry
        return {"token": credentials.token, "expires_at": expiry and expiry.replace(tzinfo=UTC)}

    return fetch_token
