"""A save that fails loses nothing, and one that succeeds acts as a plain `open` would."""

import errno
import io
import os
import stat
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from torch_weft import load_exported
from torch_weft.compat import steps

GOOD = Path(__file__).with_name("linear-version-1.weft")


@pytest.fixture(scope="module")
def model():
    return load_exported(GOOD)


def holds_the_model(path):
    return load_exported(path)(np.ones((2, 2), np.float32)).tolist() == [[6], [6]]


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "disk full"), KeyboardInterrupt()])
@pytest.mark.parametrize("name", ["good", "link", "new"])
def test_a_save_that_fails_half_way_changes_nothing(model, name, error, tmp_path, monkeypatch):
    (tmp_path / "good").write_bytes(GOOD.read_bytes())
    (tmp_path / "link").symlink_to("good")
    write = zipfile.ZipFile.writestr

    def fail_at_the_weights(archive, member, content):
        if member.filename.startswith("weights"):
            raise error
        write(archive, member, content)

    monkeypatch.setattr(zipfile.ZipFile, "writestr", fail_at_the_weights)
    with pytest.raises(type(error)):
        model.save(tmp_path / name)
    assert (tmp_path / "good").read_bytes() == GOOD.read_bytes()
    assert sorted(os.listdir(tmp_path)) == ["good", "link"]


def test_a_failed_save_of_torch_xla_changes_nothing(tmp_path):
    steps.save([torch.ones(2, device="weft")], path := tmp_path / "checkpoint")
    with pytest.raises(TypeError, match="pickle"):
        steps.save([torch.zeros(2, device="weft"), threading.Lock()], path)
    assert torch.load(path)[0].tolist() == [1, 1]


def test_permissions_are_those_of_a_plain_open(model, tmp_path):
    (plain := tmp_path / "plain").write_bytes(b"")
    model.save(path := tmp_path / ("n" * 255))
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    model.save(str(path))
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.parametrize("exists", [True, False])
def test_a_symbolic_link_is_followed(model, exists, tmp_path):
    (link := tmp_path / "latest").symlink_to("model")
    if exists:
        link.write_bytes(b"old")
    model.save(link)
    assert link.is_symlink() and holds_the_model(tmp_path / "model")


def test_file_objects_and_devices_are_written_to(model, tmp_path):
    model.save(file := io.BytesIO())
    (tmp_path / "model").write_bytes(file.getvalue())
    assert holds_the_model(tmp_path / "model")
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    model.save(pipe)  # smaller than the pipe's buffer
    with open(reader, "rb") as piped:
        (tmp_path / "piped").write_bytes(piped.read())
    assert pipe.is_fifo() and holds_the_model(tmp_path / "piped")


def test_a_file_that_cannot_be_renamed_over_is_written_in_place(model, tmp_path, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EBUSY, "a mount point")

    monkeypatch.setattr(os, "replace", refuse)
    (path := tmp_path / "model").write_bytes(b"old")
    model.save(path)
    assert holds_the_model(path) and os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize(
    ("name", "error"), [("no/model", FileNotFoundError), ("", IsADirectoryError)]
)
def test_an_error_names_the_users_path(model, name, error, tmp_path):
    with pytest.raises(error) as raised:
        model.save(tmp_path / name)
    assert raised.value.filename == str(tmp_path / name)
