"""Fills an ONNX export's directory."""

import os
from collections.abc import Collection
from typing import IO

from t5_export.artifacts import manifest
from t5_export.exporters.onnx import adapters, packaging, weights
from t5_export.exporters.onnx.decoder import Decoder
from t5_export.exporters.onnx.encoder import Encoder
from t5_export.exporters.onnx.graph import Graph, WeightFile
from t5_export.models.text import Seq2SeqModel
from t5_export.quantization import balancing
from t5_export.runtime.description import AdapterTokens, Description, Draft
from t5_export.runtime.description.weights import Entry, Weights, role_of
from t5_export.runtime.versions import DECODER_FILE, ENCODER_FILE, WEIGHTS_FILE

_DRAFT_BITS = 4  # T5-Small then makes T5-Base 1.45 times as fast on sentences, and with 8 bits 1.32 times.


def save(model: Seq2SeqModel, directory: str, bits: int | None, kept_in_float: Collection[str]) -> None:
    with open(os.path.join(directory, WEIGHTS_FILE), "wb") as stream:
        file = _write_weights(model, stream, bits, kept_in_float)
        draft = None
        if small := model.draft:
            draft = Draft(small.architecture, _index(small, _write_weights(small, stream, _DRAFT_BITS, ())))
    _save_graphs(model, file, directory)
    index = Weights(directory, _index(model, file))
    rules = {name: _token_rules(adapter.model) for name, adapter in model.adapters.items()}
    own = {name: found for name, found in rules.items() if found != _token_rules(model.base)}
    Description(
        directory, model.architecture, model.policy, index, is_portable=not bits, draft=draft, token_rules=own
    ).save()
    model.vocabulary.save(directory)
    packaging.add_runtime(directory)
    manifest.write_draft(directory)


def _token_rules(model: Seq2SeqModel) -> AdapterTokens:
    return AdapterTokens(model.vocabulary.special, model.policy.sequence_bias)


def _write_weights(
    model: Seq2SeqModel, stream: IO[bytes], bits: int | None, kept_in_float: Collection[str]
) -> WeightFile:
    file = WeightFile(stream)
    balanced = balancing.balance(model) if bits else balancing.Balanced(model, {}, {}, {})
    weights.write(balanced.model, file, bits, kept_in_float, balanced.typical_inputs)
    adapters.write(model, file, balanced)
    return file


def _index(model: Seq2SeqModel, file: WeightFile) -> dict[str, Entry]:
    roles = model.architecture.fused_roles()
    return {
        name: Entry(role, dtype, shape, offset)
        for name, (offset, dtype, shape) in file.places.items()
        if (role := role_of(name, roles))
    }


def _save_graphs(model: Seq2SeqModel, file: WeightFile, directory: str) -> None:
    architecture, encoder = model.architecture, Graph("encoder", file)
    Encoder(architecture, encoder, model.policy.max_input_length).build()
    encoder.save(os.path.join(directory, ENCODER_FILE))
    if architecture.decoder_layers:
        decoder = Graph("decoder", file)
        Decoder(architecture, decoder).build()
        decoder.save(os.path.join(directory, DECODER_FILE))
