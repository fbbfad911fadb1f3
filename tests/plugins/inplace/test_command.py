import pytest
from click.testing import CliRunner

from graphmill.jobs.cli import main
from graphmill.plugins.inplace.packing import table

CLEAN = "id,lower,upper,size\né,0,3,8\nb,2,5,4\nc,3,5,8\n"


def pack(folder, content, *flags):
    (folder / "in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return CliRunner().invoke(main, ["pack", str(folder / "in.csv"), *map(str, flags)])


def test_rows_get_offsets_and_the_result_can_be_packed_again(tmp_path):
    result = pack(tmp_path, CLEAN, "--capacity", 12, "-o", tmp_path / "new/out.csv")
    assert (result.exit_code, result.stderr) == (0, "3 buffers in 12 bytes, minimal\n")
    placed = (tmp_path / "new/out.csv").read_text("utf-8")
    rows = "id,lower,upper,size,offset\né,0,3,8,{}\nb,2,5,4,{}\nc,3,5,8,{}\n"
    assert placed in (rows.format(0, 8, 0), rows.format(4, 0, 4))
    again = pack(tmp_path, placed)
    assert again.stdout == placed
    assert "'offset' is ignored" in again.stderr


def test_what_does_not_fit_fails_and_leaves_the_output_alone(tmp_path):
    (output := tmp_path / "out.csv").write_text("before")
    result = pack(tmp_path, CLEAN, "--capacity", 11, "-o", output)
    assert (result.exit_code, output.read_text()) == (1, "before")
    assert "cannot fit 11 bytes: it needs 12" in result.stderr


def test_the_source_is_not_overwritten(tmp_path):
    assert pack(tmp_path, CLEAN, "-o", tmp_path / "in.csv").exit_code == 2


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n") + ",,,\n\n",
        CLEAN.replace("8", "8.0").replace("size", "Size"),
        CLEAN.replace("8", "8E+00"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "size,buffer_id,start,end\n8,é,0,2\n4,b,2,4\n8,c,3,4",
    ],
)
def test_a_file_as_people_save_it_gives_the_same_result(tmp_path, content):
    assert pack(tmp_path, content).stdout == pack(tmp_path, CLEAN).stdout != ""


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no id column"),
        ("id,lower,upper\n", "no size column"),
        ("id,lower,start,upper,size\n", "two lower columns"),
        (CLEAN.encode("latin-1"), "not UTF-8"),
        (CLEAN + "d,1,2\n", "line 5: size is ''"),
        (CLEAN + "d,1,2,1,024\n", "line 5: 5 cells"),
        (CLEAN + "d,1,2,1.000\n", "not a whole number"),
        (CLEAN + "d,1,2,1.05E+06\n", "not a whole number"),
        (CLEAN + "Total,5,13,20\n", "looks like a total"),
        (CLEAN + "d,1,2,-4\n", "negative"),
        (CLEAN + "d,2,1,4\n", "before lower"),
        (CLEAN + "b,1,2,4\n", "'b' is used twice"),
        (CLEAN + f"d,1,2,{'9' * 18}\ne,1,2,{'9' * 18}\n", "limit of 2**60"),
        ("id,lower,upper,size,alignment\na,0,1,4,0\n", "at least 1"),
        ("id,lower,upper,size,offset\na,0,1,4,8\nb,0,1,4,\n", "fix an offset"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, message):
    result = pack(tmp_path, content)
    assert result.exit_code == 2
    assert "in.csv" in result.stderr
    assert message in result.stderr


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "MAX_FILE_BYTES", 10)
    assert "larger than the limit" in pack(tmp_path, CLEAN).stderr


def test_alignment_is_kept_and_an_id_never_becomes_a_formula(tmp_path):
    result = pack(tmp_path, "id,lower,upper,size,alignment\n=A1,0,1,3,8\n-1,0,1,5,8\n")
    assert result.stdout.splitlines()[1:] == ["'=A1,0,1,3,8,8", "-1,0,1,5,8,0"]
