"""Fills an ONNX export's directory."""

import dataclasses
import json
import os
from collections.abc import Collection

from t5_export import runtime
from t5_export.artifacts import layout
from t5_export.exporters.onnx import weights
from t5_export.exporters.onnx.decoder import Decoder
from t5_export.exporters.onnx.encoder import Encoder
from t5_export.exporters.onnx.graph import Graph, WeightFile
from t5_export.models.text import Seq2SeqModel
from t5_export.quantization import balancing
from t5_export.runtime.onnx.config import CONFIG_FILE, DECODER_FILE, ENCODER_FILE, WEIGHTS_FILE, Config
from t5_export.system import files

_REQUIREMENTS = "numpy>=1.24\nonnxruntime>=1.22\nsentencepiece>=0.2\n"


def save(model: Seq2SeqModel, directory: str, bits: int | None, kept_in_float: Collection[str]) -> None:
    architecture = model.architecture
    with open(os.path.join(directory, WEIGHTS_FILE), "wb") as stream:
        file = WeightFile(stream)
        weights.write(balancing.balanced(model) if bits else model, file, bits, kept_in_float)
    encoder = Graph("encoder", file)
    Encoder(architecture, encoder).build()
    encoder.save(os.path.join(directory, ENCODER_FILE))
    if architecture.decoder_layers:
        decoder = Graph("decoder", file)
        Decoder(architecture, decoder).build()
        decoder.save(os.path.join(directory, DECODER_FILE))
    config = Config(
        policy=model.policy,
        vocab_size=architecture.vocab_size,
        d_model=architecture.d_model,
        d_ff=architecture.d_ff,
        num_heads=architecture.num_heads,
        head_size=weights.head_size(architecture),
        decoder_layers=architecture.decoder_layers,
    )
    with open(os.path.join(directory, CONFIG_FILE), "w", encoding="utf-8") as text:
        json.dump(dataclasses.asdict(config), text, indent=2)
    model.vocabulary.save(directory)
    _copy_runtime(directory)


def _copy_runtime(directory: str) -> None:
    source = os.path.dirname(runtime.__file__)
    for name in files.walk(source):
        if "__pycache__" not in name:
            files.copy(os.path.join(source, name), os.path.join(directory, layout.RUNTIME_PACKAGE, name))
    with open(os.path.join(directory, layout.REQUIREMENTS), "w", encoding="utf-8") as text:
        text.write(_REQUIREMENTS)
