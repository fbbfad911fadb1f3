"""Tell a report's format from its file name. Job files need this, so it imports little."""

from posixpath import splitext


def format_of(file: str) -> str:
    suffix = splitext(file)[1].lower().removeprefix(".")
    return "html" if suffix == "htm" else suffix


def check_file(file: str) -> str:
    if format_of(file) not in ("html", "json", "csv"):
        raise ValueError("expected a name that ends in .html, .json or .csv")
    return file
