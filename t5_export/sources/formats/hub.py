"""Downloads from the Hugging Face hub, one file at a time, into its usual cache."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator

from t5_export.errors import InputError

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?", re.ASCII)
# The hub moved these, and not every mirror follows its redirects.
_MOVED = {f"t5-{size}": f"google-t5/t5-{size}" for size in ("small", "base", "large", "3b", "11b")}


def is_name(text: str) -> bool:
    """Whether `text` has the form OWNER/MODEL or OWNER/MODEL@REVISION."""
    return _NAME.fullmatch(text) is not None


def download_file(repo: str, filename: str) -> str:
    """The local path of one file of a repository."""
    if (path := Repository(repo).download(filename)) is None:
        raise InputError(f"{repo} on the Hugging Face hub has no {filename}.\nCheck the name.")
    return path


def not_found(name: str) -> InputError:
    return InputError(
        f"{name} does not exist, as a directory or as a model on the Hugging Face hub.\n"
        "Check the path or the name. For a private model, log in with `hf auth login`."
    )


class Repository:
    """All of its files come from one commit: the one that the first of them came from."""

    def __init__(self, name: str) -> None:
        repo, _, revision = name.partition("@")
        self._name, self._repo, self._revision = name, _MOVED.get(repo, repo), revision or "main"
        self._reached = False

    def download(self, filename: str) -> str | None:
        """None only where the hub says that there is no such file; a failure to ask is an error."""
        import huggingface_hub
        from huggingface_hub import constants, errors

        if self._reached:
            cached = huggingface_hub.try_to_load_from_cache(self._repo, filename, revision=self._revision)
            if cached is not None or constants.HF_HUB_OFFLINE:
                return cached if isinstance(cached, str) else None
        with self._explained(filename):
            try:
                path = huggingface_hub.hf_hub_download(self._repo, filename, revision=self._revision)
            except errors.LocalEntryNotFoundError as error:
                # A mirror's 404 lacks the header that says what was not found, and ends up here.
                status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
                if status != 404 and not self._cache_lacks(filename):
                    raise
                return None
            except errors.EntryNotFoundError:
                return None
        self._revision, self._reached = os.path.basename(path[: -len(filename) - 1]), True
        return path

    def _cache_lacks(self, filename: str) -> bool:
        """Whether the cache knows that there is no such file. Offline, what it has counts as all."""
        import huggingface_hub
        from huggingface_hub import constants

        if huggingface_hub.try_to_load_from_cache(self._repo, filename, revision=self._revision) is not None:
            return True
        cache = os.path.join(constants.HF_HUB_CACHE, "--".join(["models", *self._repo.split("/")]))
        places = (os.path.join(cache, kind, self._revision) for kind in ("refs", "snapshots"))
        return constants.HF_HUB_OFFLINE and any(map(os.path.exists, places))

    @contextlib.contextmanager
    def _explained(self, filename: str) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError as error:
            raise InputError(
                f"{self._name} is a gated model on the Hugging Face hub.\n"
                "Accept its terms on its page, and log in with `hf auth login`."
            ) from error
        except (
            errors.RepositoryNotFoundError,
            errors.RevisionNotFoundError,
            errors.HFValidationError,
        ) as error:
            raise not_found(self._name) from error
        # The errors of a transfer are those of requests or of httpx, by the hub client's version.
        except Exception as error:
            cause = (str(error.__cause__ or error).strip() or type(error).__name__).splitlines()[0][:200]
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
                raise InputError(
                    f"cannot store {filename} of {self._name} in the download cache: {error.strerror}.\n"
                    "Set HF_HOME to a writable directory with room."
                ) from error
            if self._reached:
                raise InputError(
                    f"the download of {filename} from {self._name} broke off ({cause}).\n"
                    "Run the command again: the files that are complete are kept."
                ) from error
            raise InputError(
                f"{self._name} does not exist as a directory, and the Hugging Face hub did not deliver its "
                f"{filename} ({cause}).\nCheck the path or the name, and the network."
            ) from error
