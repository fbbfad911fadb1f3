"""The report's file formats. Cheap to import, since every job file may name one."""

from posixpath import splitext


def format_of(file: str) -> str:
    suffix = splitext(file)[1].lower().removeprefix(".")
    return "html" if suffix == "htm" else suffix


def check_file(file: str) -> str:
    if format_of(file) not in ("html", "json", "csv"):
        raise ValueError("expected a name that ends in .html, .json or .csv")
    return file
