import pytest

from graphmill.engine.units import parse_size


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
