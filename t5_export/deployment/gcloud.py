"""Runs gcloud commands, or writes them out for a shell."""

import dataclasses
import shlex
import shutil
import subprocess
from collections.abc import Sequence

from t5_export.errors import ExportError, InputError
from t5_export.system import progress

# Stands for gcloud's default project in an image's name. No real argument can hold a NUL.
DEFAULT_PROJECT = "\0project\0"
_ASK_PROJECT = ("config", "get-value", "project")


class GcloudFailed(ExportError):
    exit_status = 1


@dataclasses.dataclass(frozen=True)
class Step:
    label: str
    arguments: tuple[str, ...]  # After `gcloud`.
    unless: tuple[str, ...] = ()  # If this command succeeds, the step's work is already done.

    def __str__(self) -> str:
        command = _for_a_shell(self.arguments)
        return f"{_for_a_shell(self.unless)} >/dev/null 2>&1 || {command}" if self.unless else command


def project_in_image(project: str) -> str:
    """A project of a domain, `example.com:name`, is two parts of an image's path."""
    return project.replace(":", "/")


def default_project() -> str:
    asked = subprocess.run(
        [_program(), *_ASK_PROJECT], stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    if asked.returncode or not asked.stdout.strip():
        raise InputError(
            "gcloud has no default project.\nPass --project, or run `gcloud config set project`."
        )
    return asked.stdout.strip()


def execute(steps: Sequence[Step]) -> None:
    gcloud = _program()
    for done, step in enumerate(steps):
        if step.unless and _succeeds([gcloud, *step.unless, "--quiet"]):
            continue
        with progress.stage(step.label):
            status, message = _run([gcloud, *step.arguments, "--quiet"])
        if status:
            lines = [f"{step.label} failed: gcloud ended with status {status}.", *message]
            lines += ["Once the cause is mended, these commands finish the job:", *map(str, steps[done:])]
            raise GcloudFailed("\n".join(lines))


def _program() -> str:
    if found := shutil.which("gcloud"):
        return found
    raise InputError(
        "gcloud is not on PATH.\n"
        "Install the Google Cloud CLI and run `gcloud auth login`, or pass --dry_run for the commands."
    )


def _for_a_shell(arguments: Sequence[str]) -> str:
    project = f'"$(gcloud {shlex.join(_ASK_PROJECT)} | tr : /)"'
    words = (project.join(map(shlex.quote, argument.split(DEFAULT_PROJECT))) for argument in arguments)
    return " ".join(("gcloud", *words))


def _succeeds(command: list[str]) -> bool:
    return not subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False).returncode


def _run(command: list[str]) -> tuple[int, list[str]]:
    """Shows gcloud's progress as it comes, and keeps its error for ours."""
    message: list[str] = []
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        assert process.stdout
        for line in map(str.rstrip, process.stdout):
            if message or line.startswith("ERROR"):
                message.append(line)
            elif line.strip(". "):
                progress.say(f"  {line}")
    if not process.returncode:
        for line in message:
            progress.say(f"  {line}")
    return process.returncode, message
