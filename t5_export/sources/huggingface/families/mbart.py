"""mBART-25 and mBART-50: BART with each norm before its block. Their tokenizers tell the two apart."""

import dataclasses

from t5_export.runtime.description.architecture import Architecture
from t5_export.sources.formats.json_settings import JsonConfig
from t5_export.sources.huggingface.families import bart
from t5_export.sources.huggingface.families.family import Tensors
from t5_export.sources.notes import Notes


def _architecture(config: JsonConfig, tensors: Tensors, notes: Notes) -> Architecture:
    return dataclasses.replace(bart.architecture(config, tensors, notes), norm_first=True)


MBART = dataclasses.replace(
    bart.BART,
    title="mBART",
    defaults={key: value for key, value in bart.BART.defaults.items() if key != "decoder_start_token_id"},
    architecture=_architecture,
    starts_with_last_label=True,
)
