"""What writing over a file keeps of it."""

import os
import stat
import sys

import pytest

import explorer as ex
from explorer.record.files import check_writable, replacing
from tests import tiny

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("old", [0o600, 0o664, 0o400])
def test_a_saved_run_and_a_table_keep_the_mode_of_the_file_they_replace(tmp_path, old):
    trace = tiny.run(tiny.model(), ex.Sink(1, 3), tiny.ids(9)).trace
    table = ex.compare(tiny.model(), tiny.ids(9), [ex.Sink(1, 3)])
    for number, write in enumerate((trace.save, trace.to_csv, table.to_csv)):
        (path := tmp_path / str(number)).write_text("old")
        path.chmod(old)
        os.utime(path, (0, 0))
        write(path)
        assert (mode(path), path.stat().st_size > 3, path.stat().st_mtime > 0) == (old, True, True)


def test_the_draft_of_a_private_file_is_private_and_a_new_file_is_as_usual(tmp_path):
    (usual := tmp_path / "usual").touch()
    with replacing(path := tmp_path / "new") as file:
        file.write(b"new")
    assert mode(path) == mode(usual)
    path.chmod(0o600)
    with replacing(path) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == 0o600


def test_a_link_stays_a_link_to_the_new_content(tmp_path):
    (tmp_path / "private").mkdir()
    (target := tmp_path / "private" / "run").write_text("old")
    target.chmod(0o600)
    (link := tmp_path / "link").symlink_to("private/run")
    with replacing(link) as file:
        file.write(b"new")
    assert (link.is_symlink(), target.read_text(), mode(target)) == (True, "new", 0o600)


def test_a_groups_rights_never_pass_to_another_group(tmp_path, monkeypatch):
    groups = {os.getegid() + 1} if os.geteuid() == 0 else {*os.getgroups()} - {os.getegid()}
    if not groups:
        pytest.skip("needs a user in two groups")
    (path := tmp_path / "run").touch()
    os.chown(path, -1, group := groups.pop())
    path.chmod(0o640)
    with replacing(path):
        pass
    assert (path.stat().st_gid, mode(path)) == (group, 0o640)

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "chown", refuse)
    with replacing(path):
        pass
    assert mode(path) == 0o600


def test_a_pipe_is_never_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(ValueError, match="it is a device or a pipe"):
        check_writable(pipe)
    with pytest.raises(ValueError, match="it is a device or a pipe"), replacing(pipe):
        pass
    assert pipe.is_fifo()
