import json

import pytest

from graphmill.engine import ConfigError, Misfit
from tests.plugins.samples.files import as_lists, read, write_tokenizer

IDS = "int64[B, S] input_ids"
CAT, DOG = [[2, 5, 6, 10, 8, 3]], [[2, 11, 9, 3]]


@pytest.fixture
def file(tmp_path):
    write_tokenizer(tmp_path, model_max_length=8)

    def write(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("s.txt", "a cat, sat\nZoë ran\n"),
        ("s.TXT", "\r\n a cat, sat \r\n\r\nZoë ran"),
        ("s.jsonl", '"a cat, sat"\n\n{"text": "Zoë ran", "id": 2}\n'),
        ("s.csv", 'id,text\n1,"a cat, sat"\n2,Zoë ran\n'),
        ("s.csv", "Requests of May;\r\n;\r\n Text ;id\r\na cat, sat;1\r\nZoë ran;2\r\n;\r\n"),
        ("s.tsv", 'sentence\na cat, sat\n"Zoë ran"\n'),
    ],
)
def test_files_as_people_save_them_give_the_same_tokens(file, name, text, encoding):
    assert as_lists(read(file(name, text, encoding), IDS)) == [
        {"input_ids": CAT},
        {"input_ids": DOG},
    ]


@pytest.mark.parametrize("text", ["premise,hypothesis,label\ncat,dog ran,No", "cat,dog ran,1"])
def test_pairs_and_labels(file, text):
    file("config.json", json.dumps({"id2label": {"0": "yes", "1": "no"}}))
    inputs = f"{IDS}, int32[B, S] segment_ids, int64[B, S] input_mask"
    assert as_lists(read(file("s.csv", text), inputs)) == [
        {
            "input_ids": [[2, 6, 3, 7, 9, 3]],
            "segment_ids": [[0, 0, 0, 1, 1, 1]],
            "input_mask": [[1] * 6],
            "label": [1],
        }
    ]


def test_text_is_cut_and_padded_to_what_the_model_takes(file):
    path = file("s.txt", "cat\n" + "dog " * 20)
    assert [r["input_ids"].shape for r in read(path, IDS)] == [(1, 3), (1, 8)]
    fixed = read(path, "int64[1, 4] input_ids")
    assert [r["input_ids"].tolist() for r in fixed] == [[[2, 6, 3, 0]], [[2, 7, 7, 3]]]


def test_a_decoder_begins_with_an_empty_cache(file):
    inputs = (
        f"{IDS}, int64[B, S] position_ids, float[B, 2, P, 4] past_key, bool[1] use_cache_branch"
    )
    (request,) = read(file("s.txt", "cat"), inputs)
    assert request["past_key"].shape == (1, 2, 0, 4) and not request["use_cache_branch"]
    assert request["position_ids"].tolist() == [[0, 1, 2]]


def test_a_model_of_strings_needs_no_tokenizer(tmp_path):
    (tmp_path / "s.txt").write_text("a cat\n")
    assert as_lists(read(tmp_path / "s.txt", "string[N, 1] x")) == [{"x": [["a cat"]]}]


def test_a_long_file_is_sampled_all_through(tmp_path):
    (tmp_path / "s.txt").write_text("\n".join(map(str, range(10_000))))
    lines = [int(request["x"][0]) for request in read(tmp_path / "s.txt", "string[N] x")]
    assert len({*lines}) == 1024 and 450 < sum(line >= 5000 for line in lines) < 574


def test_the_tokenizer_may_be_above_a_version_folder(file, tmp_path):
    assert read(file("s.txt", "cat"), IDS, tmp_path / "1")
    with pytest.raises(Misfit, match=r"s\.txt takes a tokenizer\.json beside the model"):
        read(tmp_path / "s.txt", IDS, tmp_path / "another")


def test_no_code_from_the_folder_runs(file, tmp_path):
    write_tokenizer(tmp_path, tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    file("own.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(Misfit, match="cannot be used"):
        read(file("s.txt", "cat"), IDS)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "text", "error", "message"),
    [
        ("s.txt", "Zoë", ConfigError, "s.txt cannot be read: it is not UTF-8"),
        ("s.txt", "\n", Misfit, "s.txt holds no requests"),
        ("s.jsonl", '"cat"\n{text}', ConfigError, "line 2 is not JSON"),
        ("s.jsonl", '{"text": "cat"}\n{"txt": "dog"}', ConfigError, "line 2 has no text"),
        ("s.csv", "tweet,mood\ncat,glad", Misfit, "s.csv has no column called text"),
        ("s.csv", "text,label\na cat, sat,1", ConfigError, "line 2 has 3 cells and not 2"),
        ("s.csv", 'text,label\n"a cat,1\ndog,0', ConfigError, "quotation mark"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(file, name, text, error, message):
    with pytest.raises(error, match=message):
        read(file(name, text, "cp1252"), IDS)
