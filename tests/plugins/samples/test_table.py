import numpy as np
import pytest

from graphmill.engine import ConfigError, Misfit
from tests.plugins.samples.files import as_lists, read

NAMED = "float[N, 1] petal_width__cm_, int64[N, 1] age, string[N] town"


def table(tmp_path, text, inputs, name="s.csv"):
    (tmp_path / name).write_text(text, "utf-8")
    return as_lists(read(tmp_path / name, inputs))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("s.csv", "town,Age,petal width (cm),id,target\n007,30,1.5,x,1\n"),
        ("s.csv", "sep=;\ntown;age;petal width (cm);label\n007;30,0;1,5;TRUE\n"),
        ("s.jsonl", '{"town": "007", "age": 30, "petal width (cm)": 1.5, "label": 1}'),
    ],
)
def test_inputs_take_the_columns_of_their_names(tmp_path, name, text):
    row = {"petal_width__cm_": [[1.5]], "age": [[30]], "town": ["007"], "label": [1]}
    assert table(tmp_path, text, NAMED, name) == [row]


@pytest.mark.parametrize(
    "text", ["a,b,c\n1,2.5,\n", "1,2.5,NA\n", ",0,1,2\n7,1,2.5,\n", "a\ty\tb\tc\n1\t0\t2.5\tnan\n"]
)
def test_one_input_takes_all_the_columns(tmp_path, text):
    (row,) = table(tmp_path, text, "float[N, 3] X")
    np.testing.assert_equal(row["X"], [[1, 2.5, np.nan]])


@pytest.mark.parametrize(
    ("text", "inputs", "error", "message"),
    [
        ("a,b,id\n1,2,3", "float[N, 2] X", Misfit, "s.csv has no 2 columns"),
        ("town,age\nRome,3", NAMED, Misfit, "no header with the columns petal_width__cm_, age"),
        ('a,b\n"1,234",2', "float[N, 2] X", ConfigError, "line 2 has '1,234' for a"),
        ("a;b\n1,5;2\n3;1.234", "float[N, 2] X", ConfigError, "line 2 has '1,5' for a"),
        ("a,b\n1,", "int64[N, 2] X", ConfigError, "line 2 has no whole number for X"),
        ("a,A\n1,2", "float[N, 2] X", ConfigError, "two columns are called 'a'"),
    ],
)
def test_what_is_ambiguous_gets_a_message(tmp_path, text, inputs, error, message):
    with pytest.raises(error, match=message):
        table(tmp_path, text, inputs)
