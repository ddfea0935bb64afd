"""Readers of checkpoints. Each module has `recognizes(request)` and `read(request)`."""

from typing import Any

from t5_export.errors import InputError
from t5_export.models.base import SourceModel
from t5_export.models.text import Seq2SeqModel, TextModel
from t5_export.sources.elmo import reader as elmo_reader
from t5_export.sources.formats import hub
from t5_export.sources.huggingface import reader as huggingface_reader
from t5_export.sources.mesh import live
from t5_export.sources.mesh import reader as mesh_reader
from t5_export.sources.request import SourceRequest
from t5_export.sources.t5x import reader as t5x_reader
from t5_export.system import files

# The first to recognize a location reads it. ELMo's training checkpoints look like Mesh-TF's.
_READERS = (elmo_reader, huggingface_reader, t5x_reader, mesh_reader)


def read(request: SourceRequest, live_model: Any = None) -> SourceModel:
    model = _read(request, live_model)
    adapters = model.adapters if isinstance(model, Seq2SeqModel) else {}
    if request.adapters and not adapters:
        raise InputError(
            f"{model.source.location} is no Hugging Face model, as a LoRA's base is.\nLeave --adapter out."
        )
    readings = [model, *(adapter.model for adapter in adapters.values())]
    found = [key for own in readings if isinstance(own, TextModel) for key in own.declined_settings]
    if unused := [key for key in request.ignored_settings if key not in found]:
        raise InputError(
            f"{model.source.location} has no setting {unused[0]} that could be ignored.\n"
            f"Check its spelling, or leave --ignore_setting={unused[0]} out."
        )
    return model


def _read(request: SourceRequest, live_model: Any) -> SourceModel:
    if live_model is not None:
        return live.read(live_model, request)
    for reader in _READERS:
        if reader.recognizes(request):
            return reader.read(request)
    location = request.model_dir
    if not files.exists(location):
        raise InputError(
            f"{location} does not exist.\nName a model's directory, or a hub name such as google-t5/t5-small."
        )
    on_the_hub = f" For the hub's model of that name, write {location}@main." if hub.is_name(location) else ""
    raise InputError(
        f"{location} holds no model that can be exported.\n"
        "Name a directory with model.ckpt-* files (Mesh-TF), checkpoint_* (T5X), config.json (Hugging Face) "
        f"or options.json (ELMo). A PyTorch file goes in --weights, over its base model.{on_the_hub}"
    )
