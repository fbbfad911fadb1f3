"""A check on paths for commands that run under `ray job submit`. It imports nothing heavy."""

from graphmill.engine.errors import ConfigError


def refuse_package_cache(location: str) -> None:
    """Refuse an output in Ray's copy of the working directory, which Ray later removes."""
    if "/runtime_resources/working_dir_files/" in location:
        raise ConfigError(
            f"{location} is in Ray's copy of the working directory, where it would be lost; "
            "give an absolute path or a bucket"
        )
