"""What the user said about the checkpoint to read."""

import dataclasses

from t5_export.sources.formats.gin_syntax import Binding


@dataclasses.dataclass(frozen=True)
class SourceRequest:
    model_dir: str
    checkpoint_step: int = -1
    vocabulary: str | None = None
    weights: str | None = None
    adapters: tuple[tuple[str, str], ...] = ()  # The name and the location of each LoRA to keep unmerged.
    module_imports: tuple[str, ...] = ()
    # The user's bindings of t5's and Mesh-TF's own gin names. They overrule the operative config.
    upstream_bindings: tuple[Binding, ...] = ()
    ignored_settings: tuple[str, ...] = ()
