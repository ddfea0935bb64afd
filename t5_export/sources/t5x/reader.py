"""Reads a T5X model directory, one of its steps, or a step's `checkpoint` file."""

import dataclasses
import os
import re

from t5_export.errors import InputError
from t5_export.models import language_names
from t5_export.models.base import LazyTensor, Source, T5xRecipe
from t5_export.models.tensor_checks import check_vocabulary_fits
from t5_export.models.text import Seq2SeqModel
from t5_export.sources.formats import flax_file, tensorstore_files
from t5_export.sources.mesh import vocabulary as seqio_vocabulary
from t5_export.sources.notes import Notes
from t5_export.sources.request import SourceRequest
from t5_export.sources.t5x import network, steps
from t5_export.sources.t5x.config import FILE_NAME, GinConfig
from t5_export.system import downloads

# Beside `target` lies the optimizer's `state`. Orbax leaves out the level above them, or adds an underscore.
_WEIGHT = re.compile(r"(?:_?optimizer\.)?target\.(.+)")


def recognizes(request: SourceRequest) -> bool:
    return steps.is_there(request.model_dir)


def read(request: SourceRequest) -> Seq2SeqModel:
    if request.weights:
        raise InputError(
            f"--weights applies to a Hugging Face model, and {request.model_dir} is T5X's.\n"
            "Give --model_dir the base model that the file was trained from."
        )
    notes = Notes(request.ignored_settings)
    step = steps.find(request.model_dir, request.checkpoint_step, notes)
    config = GinConfig(step.homes, request.upstream_bindings)
    with notes.asking(config.path or os.path.join(step.homes[-1], FILE_NAME)):
        return _read(request, step, config, notes)


def _read(request: SourceRequest, step: steps.SavedStep, config: GinConfig, notes: Notes) -> Seq2SeqModel:
    config.require_plain_t5(notes)
    decoding = config.decoding(notes)
    path, its_files = step.downloaded()
    weights = network.unstacked(_weights(path), config.network)
    architecture, tensors = network.read(weights, config.network, step.path, notes)

    home, rows = os.path.dirname(config.path) if config.path else step.homes[0], architecture.vocab_size
    seqio_vocabulary.require_usual(config.bindings, notes)
    named = None if request.vocabulary else config.vocabulary()
    found = seqio_vocabulary.find(request, home, config.sentinels(), rows, named)
    found = found.with_sentinels_for(rows, notes)
    vocabulary = found.vocabulary()
    check_vocabulary_fits(vocabulary, rows, found.path or home)
    decoding = dataclasses.replace(decoding, languages=language_names.of_madlad(vocabulary))
    source = Source(
        kind="t5x",
        location=request.model_dir,
        directory=downloads.place_of(home),
        files=(*its_files, *filter(None, (config.path, found.path))),
        step=step.number,
        notes=(*notes, *found.notes),
        t5x=T5xRecipe(path, config.network.values),
        saved_gin=config.saved,
        given_gin=tuple(request.upstream_bindings),
    )
    return Seq2SeqModel(
        source, tensors, vocabulary, decoding, None, architecture, declined_settings=notes.overruled
    )


def _weights(path: str) -> dict[str, LazyTensor]:
    """Those within the msgpack file, and those that TensorStore keeps beside it, by T5X's names."""
    index = os.path.join(path, steps.INDEX_NAME) if os.path.isdir(path) else path
    found: dict[str, LazyTensor] = {}
    if os.path.isfile(index):
        found |= {".".join(keys): tensor for keys, tensor in flax_file.read(index).items()}
    if os.path.isdir(path):
        found |= tensorstore_files.read(path, _WEIGHT.fullmatch)
    matches = ((_WEIGHT.fullmatch(name), tensor) for name, tensor in found.items())
    return {match[1].replace(".", "/"): tensor for match, tensor in matches if match}
