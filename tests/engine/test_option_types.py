import pytest

from graphmill.engine import File, Names, Options, parse_size
from graphmill.engine.option_types import file_options


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [
        ("4096", 4096),
        ("12 B", 12),
        ("1.001kB", 1001),
        (" 512 kib ", 512 << 10),
        ("500M", 500 * 10**6),
        ("4Gi", 4 << 30),
        (".5TiB", 1 << 39),
    ],
)
def test_sizes(text, size_bytes):
    assert parse_size(text) == size_bytes


@pytest.mark.parametrize("text", ["", "GB", "1,5GB", "1.5.2GB", "1 000MB", "-1", "2GB 5MB", "1iB"])
def test_text_that_is_not_just_a_size_is_refused(text):
    with pytest.raises(ValueError, match="expected a size"):
        parse_size(text)


class Example(Options):
    keep: Names = ()
    table: File = "table.csv"
    maybe: File | None = None
    several: tuple[File, ...] = ()
    text: str = "table.csv"


@pytest.mark.parametrize(
    "typed", ["m0,7", " m0 , 7,", "[m0, 7]", '["m0", "7"]', "['m0','7']", ["m0", 7], ("m0", "7")]
)
def test_names_are_read_in_every_spelling(typed):
    assert Example(keep=typed).keep == ("m0", "7")


def test_patterns_and_listed_names_keep_their_brackets_and_commas():
    assert Example(keep="[ab]*[cd]").keep == ("[ab]*[cd]",)
    assert Example(keep='["x[0]"]').keep == ("x[0]",)
    assert Example(keep=["a,b"]).keep == ("a,b",)
    assert Example(keep="").keep == Example(keep="[]").keep == ()


def test_files_are_known_by_their_type():
    assert file_options(Example) == ["table", "maybe", "several"]
