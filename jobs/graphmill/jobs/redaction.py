"""Keeping credentials out of text that we log or store."""

import os
import re

_SECRET_NAME = re.compile(r"SECRET|TOKEN$|PASSWORD|(ACCESS|ACCOUNT|API|SAS|MASTER)_KEY")
_SHORTEST_SECRET = 6  # below this a value is a switch, such as "1" or "true"
_IN_ADDRESS = re.compile(r"(?<=://)[^/\s:@]+:[^/\s@]+(?=@)")
_IN_QUERY = re.compile(r"([?&][\w-]{0,40}(?:sig|signature|credential|token)=)[^&\s]+", re.I)


def redact(text: str) -> str:
    """Blank out the environment's secrets, and passwords and signatures in addresses."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and _SECRET_NAME.search(name):
            text = text.replace(value, "***")
    return _IN_QUERY.sub(r"\1***", _IN_ADDRESS.sub("***", text))


def one_line(error_text: str) -> str:
    """Shorten a library's error message to one line that holds no secrets."""
    return " ".join(redact(error_text).split())[:400]
