import concurrent.futures
import gzip
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from bert_tf import storage
from bert_tf.errors import InputError


@pytest.fixture(params=["{tmp}", "file://{tmp}", "ram://{name}"])
def root(request, tmp_path):
    return request.param.format(tmp=tmp_path, name=uuid.uuid4().hex)


def put(folder, files, last="marker", stale=()):
    with storage.replaced(folder, last, stale) as staged:
        for name, data in files.items():
            (staged / name).parent.mkdir(exist_ok=True)
            (staged / name).write_bytes(data)


def contents(folder):
    local = storage.local_folder(folder)
    return {name: (local / name).read_bytes() for name in storage.files_in(local)}


def test_files_are_listed_matched_and_read_from_any_place(root):
    put(folder := storage.join(root, "a", "b"), {"marker": b"0123456789", "in/x.txt.gz": gzip.compress(b"packed")})
    assert storage.names_in(folder) == ["in", "marker"]
    assert storage.files_in(folder) == ["in/x.txt.gz", "marker"]
    assert storage.glob(storage.join(folder, "in", "*.gz")) == [storage.join(folder, "in", "x.txt.gz")]
    assert (storage.is_folder(folder), storage.is_folder(f"{folder}/marker")) == (True, False)
    assert storage.size(f"{folder}/marker") == 10
    with storage.reading(f"{folder}/marker") as file:
        file.seek(-3, os.SEEK_END)
        assert (file.read(), file.tell(), file.seek(2), file.read(2)) == (b"789", 10, 2, b"23")
    with storage.reading(f"{folder}/in/x.txt.gz") as file:
        assert file.read() == b"packed"
    storage.remove(folder)
    assert not storage.exists(folder)


def test_replacing_a_folder_keeps_the_users_files_and_drops_stale_ones(root):
    put(folder := storage.join(root, "m"), {"marker": b"1", "old": b"1", "sub/weights": b"1", "sub/notes": b"mine"})
    put(folder, {"marker": b"2", "sub/weights": b"2"}, stale=["old"])
    assert contents(folder) == {"marker": b"2", "sub/weights": b"2", "sub/notes": b"mine"}
    assert (storage.names_in(root), storage.names_in(folder)) == (["m"], ["marker", "sub"])


@pytest.mark.parametrize("failing", range(4))
def test_where_folders_cannot_be_renamed_the_marker_never_stands_beside_a_mixture(root, failing, monkeypatch):
    put(folder := storage.join(root, "m"), old := {"marker": b"1", "weights": b"1"})
    rename, calls = storage._rename, []

    def watched(source, target):
        calls.append(source)
        if len(calls) == failing + 1:
            raise OSError("the connection broke")
        rename(source, target)
        assert "marker" not in contents(folder) or contents(folder) == old

    monkeypatch.setattr(storage, "_exchanged", lambda *_: False)
    monkeypatch.setattr(storage, "_rename", watched)
    with pytest.raises(OSError, match="the connection broke"):
        put(folder, {"marker": b"2", "weights": b"2"})
    assert contents(folder) == old


def test_the_working_directory_stays_in_place_when_it_is_replaced(tmp_path, monkeypatch):
    put(tmp_path / "m", {"marker": b"1"})
    monkeypatch.chdir(tmp_path / "m")
    put(".", {"marker": b"2"})
    assert Path("marker").read_bytes() == b"2"


def test_a_lock_keeps_others_out_under_any_spelling_and_ends_with_its_process(tmp_path):
    script = "import sys; from bert_tf import storage\nwith storage.locked(sys.argv[1]): print('tensorflow' in sys.modules, flush=True); input()"  # noqa: E501
    (tmp_path / "link").symlink_to(tmp_path / "out")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path / "out"], **pipes) as holder:
        assert holder.stdout.readline() == "False\n"
        for spelling in (f"{tmp_path}/out/", tmp_path / "link", f"file://{tmp_path}/out"):
            with pytest.raises(InputError, match="another run is writing to"):
                put(spelling, {"marker": b"1"})
        holder.kill()
    with storage.locked(tmp_path / "out"), concurrent.futures.ThreadPoolExecutor() as pool:
        put(tmp_path / "out", {"marker": b"1"})
        assert isinstance(pool.submit(put, tmp_path / "out", {"marker": b"2"}).exception(), InputError)
    assert storage.names_in(tmp_path) == ["link", "out"]


@pytest.mark.parametrize("opened", [storage.writing, lambda path: storage.replaced(path, "marker")])
def test_a_full_disk_and_sigterm_leave_nothing(tmp_path, opened):
    with pytest.raises(OSError, match="out could not be written: No space left"), opened(tmp_path / "runs" / "out"):
        Path("/dev/full").write_bytes(b"1")
    with pytest.raises(SystemExit, match="143"), opened(tmp_path / "runs" / "out"):
        signal.raise_signal(signal.SIGTERM)
    assert storage.names_in(tmp_path) == []
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_url_that_went_through_path_is_not_taken_for_a_local_folder():
    with pytest.raises(InputError, match="give a URL as a string"):
        put(Path("ram://bucket/model"), {"marker": b"1"})
