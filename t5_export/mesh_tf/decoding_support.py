"""Which decoding options Mesh-TF has."""

from t5_export.models.text import TextModel
from t5_export.runtime.api.options import TABLE, Options


def beyond_mesh(model: TextModel, options: Options) -> list[str]:
    """Those of the options, as name=value, that Mesh-TF cannot apply to this model."""
    assert model.mesh
    names = [name for name in options.changed() if "estimator" not in TABLE[name].engines]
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
