"""What the runtime must know about an export besides its graphs."""

import dataclasses
import json
import os

from ..interface import Signature, TensorSpec
from ..options import Policy

CONFIG_FILE, ENCODER_FILE, DECODER_FILE = "runtime.json", "encoder.onnx", "decoder.onnx"
WEIGHTS_FILE = "weights.bin"


@dataclasses.dataclass(frozen=True)
class Config:
    policy: Policy
    vocab_size: int
    d_model: int
    d_ff: int
    num_heads: int
    head_size: int
    decoder_layers: int

    @classmethod
    def load(cls, directory: str) -> "Config":
        with open(os.path.join(directory, CONFIG_FILE), encoding="utf-8") as text:
            fields = json.load(text)
        return cls(**{**fields, "policy": Policy.from_json(fields["policy"])})


def signatures_of(directory: str) -> dict[str, Signature]:
    """The same as a native SavedModel has."""
    config = Config.load(directory)
    text, texts = TensorSpec("string", (None,)), TensorSpec("string", (None, None))
    count, ids = TensorSpec("int32", (None,)), TensorSpec("int32", (None, None))
    number, numbers = TensorSpec("float32", (None,)), TensorSpec("float32", (None, None))
    embed = Signature({"inputs": text}, {"embeddings": TensorSpec("float32", (None, config.d_model))})
    if not config.decoder_layers:
        return {"serving_default": embed, "embed": embed}
    generated = {"outputs": texts, "scores": numbers, "truncated": TensorSpec("bool", (None,))}
    scored = {"scores": number, "targets": text, "token_log_probs": numbers}
    return {
        "serving_default": Signature({"inputs": text}, {"inputs": text, "outputs": text}),
        "embed": embed,
        "generate": Signature(
            {"inputs": text, "options": text}, generated | {"input_tokens": count, "output_tokens": count}
        ),
        "score": Signature(
            {"inputs": text, "targets": text}, scored | {"input_ids": ids, "target_ids": ids, "top_ids": ids}
        ),
    }
