"""Which file is loaded as the library, and how it is called."""

import os

import numpy as np
import pytest

from t5_export.runtime import machine
from t5_export.runtime.api.calls import Placement
from t5_export.runtime.backends import compiled, open_backend
from t5_export.runtime.backends.compiled import building, library
from tests.runtime.backends import models
from tools import declare_c

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


class Cache:
    """A machine that no library came with. Building copies the sound one, which saves its 15 seconds."""

    def __init__(self, root, monkeypatch):
        self.sound, self.builds = library.path().read_bytes(), 0
        self.directory = root / "t5_export"
        self.directory.mkdir(0o700)
        self.file = self.build(self.directory)
        self.builds = 0
        monkeypatch.setenv("XDG_CACHE_HOME", str(root))
        monkeypatch.setattr(library, "__file__", str(root / "library.py"))
        monkeypatch.setattr(building, "build", self.build)

    def build(self, directory, jobs=None):
        self.builds += 1
        (directory / "new").write_bytes(self.sound)
        (directory / "new").chmod(0o755)
        return (directory / "new").replace(directory / building.library_name())

    def load(self):
        path, functions = library._found.__wrapped__()
        assert path.read_bytes() == self.sound and library.ffi.string(functions.t5_error()) == b""
        return path


@pytest.fixture
def cache(tmp_path, monkeypatch):
    return Cache(tmp_path, monkeypatch)


def test_a_sound_library_in_the_cache_is_not_built_again(cache):
    assert (cache.load(), cache.builds) == (cache.file, 0)


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda content: b"", id="empty"),
        pytest.param(lambda content: content[: len(content) // 2], id="cut short"),
        pytest.param(lambda content: content[:30000] + bytes(4096) + content[34096:], id="a lost block"),
    ],
)
def test_a_damaged_library_is_never_loaded_and_is_built_again(cache, damage, tmp_path):
    for file in (cache.file, tmp_path / cache.file.name):  # The second is the one that came with the code.
        file.write_bytes(damage(cache.sound))
    assert (cache.load(), cache.builds) == (cache.file, 1)


@pytest.mark.may_skip
@pytest.mark.parametrize(
    "expose",
    [
        pytest.param(lambda file: file.chmod(0o775), id="writable"),
        pytest.param(lambda file: os.chown(file, NOBODY, NOBODY), id="another's", marks=as_root),
    ],
)
def test_a_library_that_another_user_could_have_written_is_replaced(cache, expose):
    expose(cache.file)
    assert (cache.load(), cache.builds) == (cache.file, 1)


def test_the_users_own_cache_is_closed_to_others(cache):
    cache.directory.chmod(0o777)
    assert cache.load() == cache.file and cache.directory.stat().st_mode & 0o777 == 0o700


@as_root
@pytest.mark.may_skip
@pytest.mark.parametrize("is_link", [False, True])
def test_another_users_cache_is_refused(cache, is_link, tmp_path):
    if is_link:
        cache.directory.symlink_to(cache.directory.rename(tmp_path / "ours"))
    os.lchown(cache.directory, NOBODY, NOBODY)
    with pytest.raises(library.NotBuilt, match="another user can write to .*t5_export.*set XDG_CACHE_HOME"):
        cache.load()
    assert not cache.builds


def test_a_relative_cache_is_not_looked_for_in_the_working_directory(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", ".")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert cache.load() == tmp_path / "home/.cache/t5_export" / cache.file.name


def test_the_declarations_are_what_the_header_gives():
    assert (declare_c.COMPILED / "declarations.py").read_text("utf-8") == declare_c.declarations()


def test_the_library_is_never_called_by_the_declarations_of_another_header(tmp_path, monkeypatch):
    (tmp_path / "t5.h").write_text((building.SOURCES / "t5.h").read_text().replace("int32_t", "int64_t"))
    monkeypatch.setattr(building, "SOURCES", tmp_path)
    with pytest.raises(RuntimeError, match="tools.declare_c"):
        library._found.__wrapped__()


def test_a_struct_takes_exactly_the_fields_and_types_of_the_header():
    held, ids = compiled._Held(), np.zeros(1, np.int32)
    fields = {"ids": held.array(ids, np.int32, 1), "lengths": held.array(ids, np.int32, 1), "size": 7}
    fields["adapters"] = compiled.ffi.NULL
    assert held.struct("Sequences", count=1, **fields).size == 7
    with pytest.raises(TypeError, match="count"):
        held.struct("Sequences", **fields)
    with pytest.raises(TypeError, match=r"float\[\]"):
        held.struct("Sequences", count=1, **fields | {"ids": held.array(ids, np.float32, 1)})


@pytest.mark.parametrize("kind", ["compiled", "onnxruntime"])
def test_the_caches_fit_beside_the_weights_and_the_workspaces(kind, monkeypatch):
    description, threads = models.export("wide-float32"), 2
    a, weights = description.architecture, os.path.getsize(description.weights.path)
    token = a.cached_floats * 4
    # At the least, a thread that runs a full pass holds its states, queries, keys and values.
    workspaces = threads * 576 * 4 * a.encoder.d_model * 4 if kind == "compiled" else 0
    limit = 1.08 * (weights + workspaces)
    monkeypatch.setattr(machine, "usable_memory", lambda *_: limit)
    assert (
        0
        < open_backend(description, Placement(threads, backend=kind)).capacity * token
        <= limit - weights - workspaces
    )
