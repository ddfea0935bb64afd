"""Pegasus: BART with sinusoids for positions, and with each norm before its block."""

import dataclasses

from t5_export.runtime.description.architecture import Architecture
from t5_export.sources.formats.json_settings import JsonConfig
from t5_export.sources.huggingface.families import bart
from t5_export.sources.huggingface.families.family import Tensors
from t5_export.sources.notes import Notes


def _architecture(config: JsonConfig, tensors: Tensors, notes: Notes) -> Architecture:
    return dataclasses.replace(
        bart.architecture(config, tensors, notes), norm_first=True, embedding_norm=False
    )


PEGASUS = dataclasses.replace(
    bart.BART,
    title="Pegasus",
    defaults={
        "tie_word_embeddings": True,
        "pad_token_id": 0,
        "eos_token_id": 1,
        "decoder_start_token_id": 0,
        "forced_eos_token_id": 1,
    },
    architecture=_architecture,
    stored=bart.stored_with_sinusoids,
)
