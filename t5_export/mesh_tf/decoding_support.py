"""Which decoding options Mesh-TF has."""

from t5_export.models.text import TextModel
from t5_export.runtime.decoding.options import ONNX_ONLY, Options

_LACKING = (
    "n_best",
    "top_p",
    "seed",
    "min_decode_length",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "typical_p",
    "encoder_no_repeat_ngram_size",
    "ban_unknown",
    "target_prefix",
    *ONNX_ONLY,
)


def beyond_mesh(model: TextModel, options: Options) -> list[str]:
    """Those of the options, as name=value, that Mesh-TF cannot apply to this model."""
    assert model.mesh
    idle = () if options.temperature else ("top_p", "typical_p", "seed")
    names = [
        name for name in _LACKING if name not in idle and getattr(options, name) != getattr(Options, name)
    ]
    if options.beam_size > 1 and model.mesh.model_type.endswith("lm"):
        names.append("beam_size")
    if options.temperature and options.top_k >= model.mesh.vocab_size:
        names.append("top_k")
    settings = [f"{name}={getattr(options, name)}" for name in names]
    if options.beam_size > 1 and model.policy.beam_scoring != "mesh":
        settings.append(f"beam_scoring={model.policy.beam_scoring!r}")
    if model.policy.clean_up_spaces:
        settings.append("clean_up_spaces=True")
    if model.policy.sequence_bias:
        settings.append("sequence_bias")
    return settings
