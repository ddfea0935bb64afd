"""Reads the model of `--draft`, and refuses one that could never save time."""

import dataclasses

from t5_export import sources
from t5_export.errors import InputError
from t5_export.models.base import SourceModel
from t5_export.models.text import Seq2SeqModel
from t5_export.runtime.text.tokenizer import Tokenizer
from t5_export.sources.request import SourceRequest

_COMPARED_IDS = 1000
_LEAST_ALIKE = 0.95  # Libraries spell sentinels in their own ways, and a fine-tune may add tokens.
_LARGEST_SHARE = 0.6  # Of the model's parameters.


def with_draft(model: SourceModel, location: str) -> Seq2SeqModel:
    model = _generating(model)
    if model.policy.choices:
        raise InputError(
            "this export answers with one of its choices, so draft has no effect.\nLeave it out."
        )
    draft = _generating(sources.read(SourceRequest(location)))
    if draft.parameter_count > _LARGEST_SHARE * model.parameter_count:
        raise InputError(
            f"the draft {location} has {draft.parameter_count:,} parameters beside the model's "
            f"{model.parameter_count:,}, so its guesses would cost more than they save.\n"
            "Choose a smaller model of the same vocabulary, or leave --draft out."
        )
    ids = range(0, model.vocabulary.target_size, model.vocabulary.target_size // _COMPARED_IDS + 1)
    ours, theirs = Tokenizer(model.vocabulary), Tokenizer(draft.vocabulary)
    if sum(ours.decode([x]).strip() == theirs.decode([x]).strip() for x in ids) < _LEAST_ALIKE * len(ids):
        raise InputError(
            f"the draft {location} has another vocabulary than {model.source.location}.\n"
            "Choose a smaller model of the same family, or leave --draft out."
        )
    source = dataclasses.replace(model.source, files=model.source.files + draft.source.files)
    return dataclasses.replace(model, source=source, draft=draft)


def _generating(model: SourceModel) -> Seq2SeqModel:
    if not isinstance(model, Seq2SeqModel) or not model.architecture.decoder_layers:
        raise InputError(
            f"{model.source.location} is not a model that generates text in an ONNX export, so it can "
            "neither be a draft nor have one.\nLeave --draft out."
        )
    return model
