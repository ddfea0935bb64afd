"""Marian (OPUS-MT): BART with sinusoids for positions, and with no norm after the embedding."""

import dataclasses

from t5_export.runtime.description.architecture import Architecture
from t5_export.sources.formats.json_settings import JsonConfig
from t5_export.sources.huggingface.families import bart, family
from t5_export.sources.huggingface.families.family import EMBEDDING, Tensors
from t5_export.sources.notes import Notes


def _architecture(config: JsonConfig, tensors: Tensors, notes: Notes) -> Architecture:
    found = dataclasses.replace(bart.architecture(config, tensors, notes), embedding_norm=False)
    if config.flag("share_encoder_decoder_embeddings", True):
        return found
    # transformers gives the decoder vocab_size rows at first, and only some checkpoints were resized.
    rows, _ = family.matrix_shape(tensors, EMBEDDING, (found.vocab_size, found.decoder.d_model))
    return dataclasses.replace(found, vocab_size=rows)


MARIAN = dataclasses.replace(
    bart.BART,
    title="Marian",
    defaults={
        "tie_word_embeddings": True,
        "pad_token_id": 58100,
        "eos_token_id": 0,
        "decoder_start_token_id": 58100,
        "forced_eos_token_id": 0,
    },
    architecture=_architecture,
    stored=bart.stored_with_sinusoids,
    unread_keys=(*bart.BART.unread_keys, "decoder_vocab_size"),  # The decoder's table shows it.
)
