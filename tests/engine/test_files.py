import os
import stat
import subprocess
import sys
import threading

import pytest

from graphmill.engine.files import atomic_write, temporary_folder


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(ZeroDivisionError), atomic_write(path) as draft:
        draft.write_text(str(1 / 0))
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("file", "old")]


def test_a_link_is_followed_and_the_mode_is_kept(tmp_path):
    (tmp_path / "file").touch(0o600)
    (tmp_path / "link").symlink_to("file")
    with atomic_write(tmp_path / "link") as draft:
        draft.write_text("new")
    assert (tmp_path / "file").read_text() == "new"
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o600


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    read = []
    reader = threading.Thread(target=lambda: read.append(pipe.read_text()), daemon=True)
    reader.start()
    with atomic_write(pipe) as draft:
        draft.write_text("new")
    reader.join(10)
    assert read == ["new"] and pipe.is_fifo()


def test_the_folder_of_a_killed_process_is_removed_by_the_next(tmp_path):
    script = (
        "import os, pathlib; from graphmill.engine.files import temporary_folder\n"
        "with temporary_folder(pathlib.Path(), '.t-'): os._exit(0)"
    )
    with temporary_folder(tmp_path, ".t-") as in_use:
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
        assert len([*tmp_path.iterdir()]) == 2
        with temporary_folder(tmp_path, ".t-") as second:
            assert {*tmp_path.iterdir()} == {in_use, second}
