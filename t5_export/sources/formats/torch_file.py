"""Lists the tensors of a PyTorch file. Only torch's weights-only unpickler ever reads it."""

import collections
import dataclasses
import functools
import re
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from t5_export.errors import InputError
from t5_export.models.base import LazyTensor
from t5_export.sources.formats.folder import first_bytes
from t5_export.sources.formats.stored_tensor import FLOAT_TYPES, StoredTensor, refuse_type
from t5_export.system import files

# Where training loops put the weights, beside the optimizer and the epoch.
_WEIGHT_KEYS = ("state_dict", "model_state_dict", "model", "module", "model_state", "net", "weights")
# Settings and metrics that such files hold too. Each is replaced by a stand-in: none is imported or called.
_BYSTANDERS = re.compile(
    r"(argparse\.Namespace|types\.SimpleNamespace|pathlib\.(_local\.)?\w*Path|datetime\.\w+"
    r"|numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct))"
    r"|(pytorch_lightning|lightning|lightning_fabric|transformers|accelerate)(\.\w+)*\.[A-Z]\w*)"
)


class _StandIn:
    def __new__(cls, *arguments: Any) -> "_StandIn":
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        pass


def read(path: str) -> dict[str, LazyTensor]:
    is_archive = first_bytes(path, 2) == b"PK"
    streams = is_archive and _is_plain_archive(path)
    weights = _weights(path, "meta") if streams else _whole(path, files.modified_ns(path))
    tensors, size = {}, files.size(path)
    for name, tensor in weights.items():
        dtype, shape = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
        if dtype not in FLOAT_TYPES:
            raise refuse_type(path, name, dtype)
        load: StoredTensor | _FromWholeFile = _FromWholeFile(path, name)
        if (start := getattr(tensor.untyped_storage(), "_checkpoint_offset", None)) is not None:
            offset = start + tensor.storage_offset() * tensor.element_size()
            load = StoredTensor(
                path, offset, dtype, shape, None if tensor.is_contiguous() else tensor.stride()
            )
            if offset + load.byte_count > size:
                raise _damaged(path, f"{name} lies beyond its end")
        tensors[name] = LazyTensor(f"{name} in {path}", shape, load)
    return tensors


def _is_plain_archive(path: str) -> bool:
    """Whether the values lie in the file as they do in memory."""
    try:
        with files.open_binary(path) as stream, zipfile.ZipFile(stream) as archive:
            return all(
                member.compress_type == zipfile.ZIP_STORED
                and (not member.filename.endswith("/byteorder") or archive.read(member) == b"little")
                for member in archive.infolist()
            )
    except zipfile.BadZipFile as error:
        raise _damaged(path, "its index, which comes last, is missing") from error


@dataclasses.dataclass(frozen=True)
class _FromWholeFile:
    """For the format before torch 1.6, which has no index to find a tensor by."""

    path: str
    name: str

    def __call__(self) -> np.ndarray:
        return _whole(self.path, files.modified_ns(self.path))[self.name].detach().float().numpy().copy()


@functools.lru_cache(maxsize=1)
def _whole(path: str, modified: int) -> Mapping[str, Any]:
    return _weights(path, "cpu")


def _weights(path: str, device: str) -> Mapping[str, Any]:
    torch = _import_torch(path)
    content = _unpickle(torch, path, device)

    def holds_tensors(value: Any) -> bool:
        return isinstance(value, Mapping) and sum(map(torch.is_tensor, value.values())) > len(value) / 2

    if isinstance(content, Mapping):
        nested = [key for key, value in content.items() if holds_tensors(value)]
        chosen = [key for key in _WEIGHT_KEYS if key in nested][:1] or nested
        if len(chosen) > 1:
            raise InputError(
                f"{path} holds several sets of tensors: {', '.join(map(str, chosen))}.\n"
                "Save the one to export under the key state_dict."
            )
        if chosen or holds_tensors(content):
            weights = content[chosen[0]] if chosen else content
            return {str(name): value for name, value in weights.items() if torch.is_tensor(value)}
    raise InputError(f"{path} holds no model weights.\nGive a file that holds a model's state_dict().")


def _unpickle(torch: Any, path: str, device: str) -> Any:
    stand_ins: dict[str, type] = {}
    while True:
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                torch.serialization.safe_globals([(kind, name) for name, kind in stand_ins.items()]),
                files.open_binary(path) as stream,
            ):
                return torch.load(stream, map_location=device, weights_only=True)
        # A damaged pickle can fail in almost any way.
        except Exception as error:
            named = re.search(r"GLOBAL (\S+)", str(error))
            if not named:
                cause = str(error).partition("WeightsUnpickler error:")[2].strip() or str(error)
                raise _damaged(path, cause.partition("\n")[0][:120] or "it ends early") from error
            if named[1] in stand_ins or not _BYSTANDERS.fullmatch(named[1]) or ".modeling_" in named[1]:
                raise InputError(
                    f"{path} is a pickle that names {named[1]}, and loading it could run code.\n"
                    "If you trust the file, load it yourself and save only the weights: "
                    "torch.save(model.state_dict(), path)."
                ) from error
            stand_ins[named[1]] = collections.OrderedDict if named[1].endswith("Dict") else _StandIn


def _import_torch(path: str) -> Any:
    fix = "Install it with `pip install 't5-export[torch]'`, or convert the file to safetensors."
    try:
        import torch
    except ImportError as error:
        raise InputError(f"{path} is a PyTorch file, and reading it takes torch.\n{fix}") from error
    if torch.__version__ < "2.6":  # A TorchVersion, which compares as a version.
        raise InputError(f"{path} is a PyTorch file, and torch before 2.6 cannot read one safely.\n{fix}")
    return torch


def _damaged(path: str, cause: str) -> InputError:
    return InputError(
        f"{path} is truncated, damaged or not a PyTorch file ({cause}).\n"
        "Copy or download it again. If training is still writing it, wait."
    )
