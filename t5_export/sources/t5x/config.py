"""What a T5X run's config.gin says of its network, vocabulary and decoding. None of it is imported or run."""

import os
from collections.abc import Sequence
from typing import Any

from t5_export.errors import InputError
from t5_export.mesh_tf.tasks import VocabularySpec
from t5_export.models.decoding import Decoding
from t5_export.sources.formats import gin_syntax
from t5_export.sources.formats.gin_syntax import Binding, GinReference
from t5_export.sources.formats.json_settings import JsonConfig
from t5_export.sources.mesh.operative_config import last_value, only_bindings, references_in
from t5_export.sources.notes import Notes
from t5_export.system import files

FILE_NAME = "config.gin"
_MODEL = "EncoderDecoderModel"
# T5Config reaches only some of their arguments, and gin reaches all.
_LAYERS: tuple[str, ...] = ("DenseGeneral", "Embed", "LayerNorm", "MlpBlock", "MultiHeadDotProductAttention")
_LAYERS += ("RelativePositionBiases", "dot_product_attention")
_DECODERS = ("beam_search", "temperature_sample")
_COUNTS_DECODES = ("predict_batch_with_aux", "DecoderParams", *_DECODERS)
# Arguments that cannot change a single greedy output, or that are read below.
_KNOWN_TO_DECODERS = [
    "num_decodes",
    "alpha",
    "rescale_log_probs",
    "max_decode_steps_hard_limit",
    "decode_rng",
]


class GinConfig:
    def __init__(self, homes: Sequence[str], users: Sequence[Binding]) -> None:
        """The user's own bindings overrule the file's."""
        self.path = next(filter(files.exists, (os.path.join(home, FILE_NAME) for home in homes)), None)
        self.where = self.path or "your gin"
        self.saved = tuple(only_bindings(gin_syntax.parse_file(self.path)) if self.path else ())
        written = [*self.saved, *users]
        self._macros = [binding for binding in written if not binding.argument]
        self.bindings = gin_syntax.expand_macros(written)
        self.network = self._arguments_of("T5Config")

    def _arguments_of(self, configurable: str) -> JsonConfig:
        return JsonConfig(
            self.where, {b.argument: b.value for b in self.bindings if b.configurable == configurable}
        )

    def require_plain_t5(self, notes: Notes) -> None:
        """Flaxformer's networks, for one, have T5's tensors and settings of their own."""
        module = last_value(self.bindings, [_MODEL], "module")
        if isinstance(module, GinReference) and not module.name.endswith("Transformer"):
            notes.cannot_apply(
                self.where,
                ["module"],
                f"to {module}, and only the Transformer of T5X's examples t5 and scalable_t5 is known",
                "Do that only if the network computes a plain T5.",
            )
            return
        for binding in (binding for binding in self.bindings if binding.configurable in _LAYERS):
            why = f"of {binding.configurable}, and an export follows only T5Config"
            notes.cannot_apply(binding.location, [binding.argument], why)

    def sentinels(self) -> list[Binding]:
        """For a file that stands in for the config's vocabulary. seqio's default is none."""
        own = [binding for binding in self.bindings if binding.configurable == "SentencePieceVocabulary"]
        path = last_value(own, ["SentencePieceVocabulary"], "sentencepiece_model_file")
        count = 100 if ".100extra" in str(path) else 0
        counts = [binding for binding in own if binding.argument == "extra_ids"]
        if path and (count or not counts):
            return [Binding("", "SentencePieceVocabulary", "extra_ids", count, self.where)]
        return counts

    def vocabulary(self) -> VocabularySpec | None:
        named = [last_value(self.bindings, [_MODEL], f"{side}_vocabulary") for side in ("input", "output")]
        named = [x for x in named if x] or [last_value(self._macros, ["VOCABULARY"], "")]
        specs = {self._vocabulary_of(next(references_in(value), None)) for value in named}
        if len(specs) > 1:
            raise InputError(
                f"{self.where} has different vocabularies for inputs and targets, and an export takes one.\n"
                "If they are the same after all, pass the file as --vocabulary."
            )
        return specs.pop()

    def _vocabulary_of(self, reference: Any) -> VocabularySpec | None:
        scope, _, selector = (
            reference.name.rpartition("/") if reference else ("", "", "SentencePieceVocabulary")
        )
        kind = selector.rpartition(".")[2]
        own = [
            b for wanted in ("", scope) for b in self.bindings if (b.scope, b.configurable) == (wanted, kind)
        ]
        arguments = JsonConfig(self.where, {binding.argument: binding.value for binding in own})
        if kind == "ByteVocabulary":
            return VocabularySpec(is_bytes=True, extra_ids=arguments.whole("extra_ids", 0, least=0))
        if not isinstance(path := arguments.take("sentencepiece_model_file"), str):
            return None
        return VocabularySpec(path=path, extra_ids=arguments.whole("extra_ids", 0, least=0))

    def decoding(self, notes: Notes) -> Decoding:
        lengths = self._lengths()
        reference = last_value(self.bindings, [_MODEL], "decode_fn")
        kind = reference.name.rpartition(".")[2] if isinstance(reference, GinReference) else _DECODERS[0]
        if kind not in _DECODERS:
            notes.cannot_apply(self.where, ["decode_fn"], f"to {reference}, which an export cannot run")
        if (count := last_value(self.bindings, _COUNTS_DECODES, "num_decodes")) not in (None, 1):
            notes.cannot_apply(
                self.where,
                ["num_decodes"],
                "and an export has neither T5X's beam search nor its best of several samples",
                f"Add --beam_size={count!s:.9} for Mesh-TF's search, which has the same length penalty.",
            )
        decoder = self._arguments_of(kind)
        longest = (
            decoder.whole("max_decode_len") or decoder.whole("max_decode_steps") or lengths.whole("targets")
        )
        sampling = _sampling(decoder) if kind == "temperature_sample" else {}
        if kind in _DECODERS:
            decoder.stop_at_unknown(_KNOWN_TO_DECODERS, notes)
        return Decoding(
            max_input_length=lengths.whole("inputs"),  # seqio cuts there.
            max_decode_length=longest,
            length_penalty=decoder.number("alpha"),
            beam_scoring="mesh",
            **sampling,
        )

    def _lengths(self) -> JsonConfig:
        values = [b.value for b in self.bindings if b.argument == "task_feature_lengths"]
        values.append(last_value(self._macros, ["TASK_FEATURE_LENGTHS"], ""))
        return JsonConfig(self.where, next((x for x in reversed(values) if isinstance(x, dict)), {}))


def _sampling(decoder: JsonConfig) -> dict[str, Any]:
    """T5X's sampler is greedy by default, with a topk of 1. A topp of 0 is off."""
    top_k, top_p = decoder.whole("topk", 1, least=0), decoder.number("topp", 0)
    if not (temperature := decoder.number("temperature", 1)) or top_k == 1:
        return {}
    return {"temperature": temperature, "top_k": top_k, "top_p": top_p or None}
