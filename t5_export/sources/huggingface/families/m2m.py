"""M2M-100 and NLLB-200: Pegasus's layers with fairseq's sinusoids, and no bias on the logits."""

import dataclasses
import functools

import numpy as np

from t5_export.runtime.description.architecture import Architecture, Role, WeightSpec
from t5_export.sources.formats.json_settings import JsonConfig
from t5_export.sources.huggingface.families import bart
from t5_export.sources.huggingface.families.family import HEAD_BIAS, Stored, Tensors
from t5_export.sources.notes import Notes


def _architecture(config: JsonConfig, tensors: Tensors, notes: Notes) -> Architecture:
    return dataclasses.replace(
        bart.architecture(config, tensors, notes),
        norm_first=True,
        embedding_norm=False,
        positionless_id=config.whole("pad_token_id", 1, least=0),
    )


def _stored(spec: WeightSpec, architecture: Architecture) -> Stored:
    if spec.role is not Role.POSITION_TABLE:
        return bart.stored(spec, architecture)
    assert architecture.positionless_id is not None
    made = functools.partial(_sinusoids, first=architecture.positionless_id + 1)
    return Stored(f"{spec.stack}.embed_positions.weights", spec.shape, if_absent=made)


def _sinusoids(shape: tuple[int, ...], first: int) -> np.ndarray:
    """All the sines, then all the cosines. The angles are rounded to float32, as they were in training."""
    positions, half = shape[0], shape[1] // 2
    exponents = np.arange(half, dtype=np.float32) * np.float32(-np.log(10_000) / (half - 1))
    rates = np.exp(exponents.astype(np.float64)).astype(np.float32)
    angles = np.arange(first, first + positions, dtype=np.float32)[:, None] * rates
    return np.concatenate([np.sin(angles), np.cos(angles), np.zeros((positions, shape[1] % 2))], axis=1)


M2M_100 = dataclasses.replace(
    bart.BART,
    title="M2M-100",
    defaults={
        **{key: value for key, value in bart.BART.defaults.items() if key != "forced_eos_token_id"},
        "activation_function": "relu",
        "scale_embedding": True,
    },
    architecture=_architecture,
    stored=_stored,
    # Early files hold the sinusoids, which transformers now makes anew.
    unused_tensors=(
        *bart.BART.unused_tensors,
        *("encoder.embed_positions.weights", "decoder.embed_positions.weights", HEAD_BIAS),
    ),
)
