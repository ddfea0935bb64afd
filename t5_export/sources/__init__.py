"""Readers of checkpoints. Each module has `recognizes(request)` and `read(request)`."""

import importlib
from typing import Any

from t5_export import files
from t5_export.errors import InputError
from t5_export.model import Model
from t5_export.sources.request import SourceRequest

# The first to recognize a location reads it. ELMo's training checkpoints look like Mesh-TF's.
_READERS = ("elmo", "huggingface", "mesh")


def read(request: SourceRequest, live_model: Any = None) -> Model:
    if live_model is not None:
        return importlib.import_module(f"{__name__}.live").read(live_model, request)
    for name in _READERS:
        reader = importlib.import_module(f"{__name__}.{name}")
        if reader.recognizes(request):
            return reader.read(request)
    if not files.exists(request.model_dir):
        raise InputError(
            f"{request.model_dir} does not exist.\n"
            "Give --model_dir a model directory, or a hub name such as google-t5/t5-small."
        )
    raise InputError(
        f"{request.model_dir} holds no model that can be exported.\n"
        "Give --model_dir a directory with model.ckpt-* files (Mesh-TF), config.json (Hugging Face) "
        "or options.json (ELMo). A PyTorch file goes in --weights, over its base model."
    )
