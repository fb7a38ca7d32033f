import os
import stat

import pytest

from dispatcher import InputError
from dispatcher.support.files import Kind, whole_file

TEXT = Kind.starting("a text", b"old")


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (KeyboardInterrupt, KeyboardInterrupt),
        (MemoryError, MemoryError),
        (OSError(28, "No space"), InputError),
    ],
)
def test_a_write_that_stops_leaves_the_old_file_and_nothing_else(tmp_path, fault, raised):
    (tmp_path / "out").write_bytes(b"old")
    with pytest.raises(raised), whole_file(tmp_path / "out", TEXT) as file:
        file.write(b"half")
        raise fault
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_link_and_a_mode_are_kept(tmp_path):
    real = tmp_path / ("n" * 255)
    real.touch(0o600)
    (tmp_path / "link").symlink_to(real)
    with whole_file(tmp_path / "link", TEXT) as file:
        file.write(b"new")
    assert (real.read_bytes(), stat.S_IMODE(real.stat().st_mode)) == (b"new", 0o600)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    with whole_file(tmp_path / "pipe", TEXT) as file:
        file.write(b"new")
    assert os.read(reader, 9) == b"new"
    os.close(reader)
