"""Publishes into a Triton model repository, which a running server may be reading."""

import contextlib
import fcntl
import os
import re
import shlex
import shutil
import textwrap
from collections.abc import Iterator

from t5_export.artifacts import layout, manifest, publishing
from t5_export.errors import InputError
from t5_export.exporters.triton import config
from t5_export.exporters.triton.generated import Generated
from t5_export.runtime.description import Description
from t5_export.system import files, progress

INTERFACE_FILE = "triton_interface.txt"
# The oldest format whose code works under today's config, which may have more tensors than it knows.
_OLDEST_COMPANION = {"KIND_CPU": 2, "KIND_GPU": 3}
_ELSEWHERE = "Choose another --export_dir or TritonExporter.model_name"


class ModelRepository(publishing.Destination):
    def __init__(self, export_dir: str, serving: config.Serving) -> None:
        super().__init__(export_dir)
        self._root, self._serving = export_dir, serving
        self.versions_dir = os.path.join(export_dir, serving.model_name)
        self._stream_dir = os.path.join(export_dir, serving.stream_name)
        self._is_remote = files.is_remote(export_dir)
        # Triton downloads each model of a remote repository apart, so one cannot reach another's weights.
        self._has_stream = serving.stream and not self._is_remote
        if not self._is_remote:
            self.staging_parent = _out_of_sight(export_dir, self.versions_dir)

    def reported_path(self, version: str) -> str:
        return self._root

    @contextlib.contextmanager
    def staging(self) -> Iterator[str]:
        self._refuse_conflicts()  # Now, and not only after minutes of work.
        with super().staging() as staged:
            yield staged

    def publish(self, staged: str) -> str:
        scratch = os.path.dirname(staged)
        extras = {
            layout.REQUIREMENTS: config.requirements(self._serving),
            layout.DOCKERFILE: config.dockerfile(self._serving),
        }
        if not Description.load(staged).architecture.decoder_layers:
            self._has_stream = False
        elif self._serving.stream and self._is_remote:
            progress.say(f"  {self._serving.stream_name} is left out: it needs a local repository.")
        with self._locked():
            self._refuse_conflicts()
            version = self._publish_model(staged, scratch)
            if self._has_stream:
                self._publish_stream(version, scratch)
            for name, body in extras.items():
                extra = Generated(os.path.join(self._root, name), body)
                self._refresh(extra, scratch)
                if extra.state() == "conflicting":
                    progress.say(f"  {extra.path} is edited, so it stays. This export would have written:")
                    progress.say(textwrap.indent(body.rstrip(), "    "))
        if not self._is_remote and shlex.quote(path := os.path.abspath(self._root)) != path:
            progress.say(
                "  Triton's Python backend cannot start from a path with spaces or shell characters:\n"
                "  give tritonserver a symbolic link to this one, or use the Dockerfile."
            )
        return version

    def _model_config(self) -> Generated:
        path = os.path.join(self.versions_dir, layout.TRITON_CONFIG)
        return Generated(path, config.model_config(self._serving))

    def _stream_config(self) -> Generated:
        path = os.path.join(self._stream_dir, layout.TRITON_CONFIG)
        return Generated(path, config.stream_config(self._serving))

    def _publish_model(self, staged: str, scratch: str) -> str:
        if files.exists(self.versions_dir) or self._is_remote:
            self._refresh(self._model_config(), scratch)
            return super().publish(staged)
        # A model directory without its config or its first version would stop a server from starting.
        whole = os.path.join(scratch, "model")
        publishing.Destination(whole).publish(staged)
        _write(os.path.join(whole, layout.TRITON_CONFIG), self._model_config().text)
        os.rename(whole, self.versions_dir)
        return os.path.join(self.versions_dir, "1")

    def _publish_stream(self, version: str, scratch: str) -> None:
        whole, number = os.path.join(scratch, "stream"), os.path.basename(version)
        files.copy(
            os.path.join(version, layout.TRITON_BACKEND), os.path.join(whole, number, layout.TRITON_BACKEND)
        )
        if not os.path.exists(self._stream_dir):
            _write(os.path.join(whole, layout.TRITON_CONFIG), self._stream_config().text)
            os.rename(whole, self._stream_dir)
            return
        self._refresh(self._stream_config(), scratch)
        # Deleting a version of the model leaves its twin here, with no weights to load.
        for twin in publishing.versions(self._stream_dir):
            name = os.path.basename(twin)
            if name == number or not os.path.isdir(os.path.join(self.versions_dir, name)):
                shutil.rmtree(twin)
        os.rename(os.path.join(whole, number), os.path.join(self._stream_dir, number))

    def _refresh(self, generated: Generated, scratch: str) -> None:
        """Touches nothing that is up to date, since a polling server would reload the model for it."""
        if generated.state() in ("absent", "outdated"):
            written = os.path.join(scratch, "text")
            _write(written, generated.text)
            (files.copy if self._is_remote else os.replace)(written, generated.path)

    def _refuse_conflicts(self) -> None:
        if publishing.versions(self._root) or layout.is_complete(self._root):
            raise InputError(
                f"{self._root} holds another kind of export, whose versions Triton would take for models.\n"
                "Choose another --export_dir."
            )
        if layout.is_triton_model(self._root):
            raise InputError(f"{self._root} is a Triton model.\nGive --export_dir the repository above it.")
        for version in publishing.versions(self.versions_dir):
            if cause := self._why_it_would_break(version):
                raise InputError(
                    f"this export's config.pbtxt would break {version}: {cause}.\n"
                    f"{_ELSEWHERE}, or remove the old versions."
                )
        configs = (
            [self._model_config(), self._stream_config()] if self._has_stream else [self._model_config()]
        )
        for generated in configs:
            if generated.state() == "conflicting":
                raise InputError(
                    f"{generated.path} is edited or someone else's, and this export would replace it.\n"
                    f"{_ELSEWHERE}, or move that file away."
                )
        for twin in publishing.versions(self._stream_dir) if self._has_stream else ():
            if set(files.list_dir(twin)) - {layout.TRITON_BACKEND, "__pycache__"}:
                raise InputError(f"{twin} is another model's version.\n{_ELSEWHERE}.")
        if not (self._has_stream or self._is_remote) and files.exists(self._stream_dir):
            raise InputError(
                f"{self._stream_dir} would go on streaming the old version's answers.\n"
                "Remove it, or export a model with a decoder and leave TritonExporter.stream on."
            )

    def _why_it_would_break(self, version: str) -> str:
        if self._is_remote and not layout.is_complete(version):
            return ""  # A killed export's, which a later one clears away.
        theirs, record = _interface_of(version), manifest.read(version)
        if theirs is None or record is None:
            return "t5_export did not write that version for Triton"
        if (kind := re.search(r"KIND_\w+", theirs)) and kind[0] != self._serving.kind:
            return f"it was exported for {kind[0]}, and this one is for {self._serving.kind}"
        if record["format_version"] < _OLDEST_COMPANION[self._serving.kind]:
            return "the code in it needs the config and the requirements that it was exported with"
        if not _lines(theirs) <= _lines(config.interface(self._serving)):
            return "it has other inputs or outputs"
        return ""

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Keeps two exports' configs and versions from interleaving. The lock leaves no file behind."""
        if self._is_remote:
            yield
            return
        os.makedirs(self._root, exist_ok=True)
        descriptor = os.open(self._root, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # Some network file systems cannot lock a directory.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


def _interface_of(version: str) -> str | None:
    path = os.path.join(version, INTERFACE_FILE)
    return files.read_text(path) if files.exists(path) else None


def _lines(interface: str) -> set[str]:
    return {line.strip(" ,") for line in interface.splitlines()}


def _out_of_sight(root: str, model_dir: str) -> str:
    """Where to stage, given that Triton takes every directory of a repository for a model."""
    root = os.path.realpath(root)
    beside = os.path.dirname(root)
    if not os.path.isdir(root) or (os.access(beside, os.W_OK) and not _is_mount(root)):
        return beside
    return model_dir  # In here, Triton passes over a directory whose name is not a number.


def _is_mount(directory: str) -> bool:
    """No rename crosses a mount. `ismount` alone misses a bind mount, such as a container's volume."""
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        if any(line.split()[4].replace(r"\040", " ") == directory for line in mounts):
            return True
    return os.path.ismount(directory)


def _write(path: str, text: str) -> None:
    with open(path, "w", encoding="utf-8") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
