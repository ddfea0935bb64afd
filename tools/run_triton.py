"""Starts the real tritonserver on a model repository, without Docker and on 127.0.0.1 only.

    python -m tools.run_triton REPOSITORY [--http_port=8000] [tritonserver's own flags]

The server comes from the nvidia-pytriton wheel, and its Python backend runs in this environment.
"""

import argparse
import contextlib
import ctypes
import dataclasses
import functools
import http.client
import importlib.metadata
import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

_HOST = "127.0.0.1"
_START_SECONDS = 600
_STOP_SECONDS = 60
_PR_SET_PDEATHSIG = 1  # Has Linux signal the server when this process dies.


class TritonError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    http: str  # Each of these is host:port.
    grpc: str
    metrics: str


def why_it_cannot_run() -> str:
    if importlib.util.find_spec("pytriton") is None:
        return "tritonserver is not installed: pip install nvidia-pytriton==0.7.0 (Linux only)"
    if not importlib.metadata.version("numpy").startswith("1."):
        return "Triton's Python stub needs NumPy 1: pip install 'numpy<2'"
    return ""


@contextlib.contextmanager
def running(
    repository: str | Path,
    ports: Sequence[int] = (0, 0, 0),
    flags: Sequence[str] = (),
    log: IO[bytes] | int | None = None,
) -> Iterator[Server]:
    """Yields once every model is ready. `ports` are for HTTP, gRPC and metrics; 0 takes a free one."""
    if reason := why_it_cannot_run():
        raise TritonError(reason)
    if not any(Path(repository).glob("*/config.pbtxt")):
        raise TritonError(f"{repository} is not a model repository: give the path that `export` printed")
    site_packages = Path(str(importlib.metadata.distribution("nvidia-pytriton").locate_file("")))
    bundle = site_packages / "pytriton" / "tritonserver"
    chosen = dict(zip(("http", "grpc", "metrics"), _claim(ports), strict=True))
    shared_memory = f"t5_export_{uuid.uuid4().hex}_"
    with tempfile.TemporaryDirectory(prefix="triton-") as backends:
        # The wheel has a stub for each Python, and expects the right one to be put beside the backend.
        shutil.copytree(bundle / "backends" / "python", Path(backends, "python"))
        stub = bundle / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
        shutil.copy(stub, Path(backends, "python"))
        # The backend hands the model's path to a shell unquoted, and hangs if it holds a space.
        plain_path = Path(backends, "models")
        plain_path.symlink_to(os.path.abspath(repository))
        command = [
            str(bundle / "bin" / "tritonserver"),
            f"--model-repository={plain_path}",
            f"--backend-directory={backends}",
            f"--backend-config=python,shm-region-prefix-name={shared_memory}",
            "--reuse-grpc-port=false",
            *(f"--{kind}-address={_HOST}" for kind in chosen),
            *(f"--{kind}-port={port}" for kind, port in chosen.items()),
            *flags,
        ]
        process = subprocess.Popen(
            command,
            env=_environment(site_packages),
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C must not reach the stubs before the server has unloaded them.
            preexec_fn=functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        try:
            server = Server(process, **{kind: f"{_HOST}:{port}" for kind, port in chosen.items()})
            _wait_until_ready(server)
            yield server
        finally:
            _stop(process)
            for leftover in Path("/dev/shm").glob(f"{shared_memory}*"):  # Of a stub that crashed.
                leftover.unlink(missing_ok=True)


def _claim(ports: Sequence[int]) -> list[int]:
    """Also keeps another server's "ready" from being taken for ours."""
    with contextlib.ExitStack() as stack:
        try:
            held = [stack.enter_context(socket.create_server((_HOST, port))) for port in ports]
        except (OSError, OverflowError) as error:
            raise TritonError(f"{error}: choose other ports") from error
        return [listener.getsockname()[1] for listener in held]


def _environment(site_packages: Path) -> dict[str, str]:
    def joined(variable: str, *first: object) -> str:
        return os.pathsep.join(str(part) for part in (*first, os.environ.get(variable)) if part)

    libraries = (site_packages / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR"))
    return os.environ | {
        "PATH": joined("PATH", Path(sys.executable).parent),
        "LD_LIBRARY_PATH": joined("LD_LIBRARY_PATH", *libraries),
        "ORT_DISABLE_TELEMETRY": "1",
        "PYTHONDONTWRITEBYTECODE": "1",  # A polling server would load a model again for its __pycache__.
    }


def _wait_until_ready(server: Server) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.process.poll() is None and time.monotonic() < deadline:
        with (
            contextlib.suppress(OSError),
            contextlib.closing(http.client.HTTPConnection(server.http, timeout=5)) as probe,
        ):
            probe.request("GET", "/v2/health/ready")
            if probe.getresponse().status == 200:
                return
        time.sleep(0.1)
    raise TritonError("tritonserver did not become ready: its log says why")


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("repository")
    for kind, port in (("http", 8000), ("grpc", 8001), ("metrics", 8002)):
        parser.add_argument(f"--{kind}_port", f"--{kind}-port", type=int, default=port)
    arguments, flags = parser.parse_known_args()
    ports = (arguments.http_port, arguments.grpc_port, arguments.metrics_port)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.default_int_handler)
    try:
        with running(arguments.repository, ports, flags) as server:
            print(f"Triton is ready: HTTP on {server.http}, gRPC on {server.grpc}", flush=True)
            return server.process.wait()
    except KeyboardInterrupt:
        return 0
    except TritonError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
