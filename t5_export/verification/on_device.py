"""Checks an export on a GPU against the same export on the CPU, for where its checkpoint is not at hand."""

from collections.abc import Callable
from typing import Any

from t5_export.runtime.description import Description
from t5_export.runtime.text.tokenizer import Vocabulary
from t5_export.verification import artifact, comparison, quality
from t5_export.verification.artifact import Artifact, Broken, Place, best_texts
from t5_export.verification.asking import Asking
from t5_export.verification.consistency import OwnChoices
from t5_export.verification.exams import GREEDY_LENGTH, plain_greedy
from t5_export.verification.oracles.question import Answer
from t5_export.verification.report import Check, Report, of_failed_loading
from t5_export.verification.settings import VerificationSettings


def here(function: Callable[..., Any], *arguments: Any) -> Any:
    """Workers are kept from GPUs, so an export on one is asked in this process."""
    return function(*arguments)


def against_cpu(directory: str, settings: VerificationSettings) -> Report:
    place = Place(directory, device=settings.device, dtype=settings.dtype)
    try:
        artifact.load(place)  # A missing GPU is no finding about the export.
        checks = _checks(place, settings)
    except Broken as error:
        checks = [of_failed_loading(error)]
    finally:
        artifact.unload()
    return Report(f"its answers on the CPU, {describe(settings)}", tuple(checks), is_independent=False)


def describe(settings: VerificationSettings) -> str:
    return f"running on {settings.device} in {settings.dtype}"


def _checks(place: Place, settings: VerificationSettings) -> list[Check]:
    description, vocabulary = Description.load(place.directory), Vocabulary.load(place.directory)
    policy, has_decoder = description.policy, description.architecture.decoder_layers > 0
    asking = Asking(policy, vocabulary)
    prompts = asking.prompts(settings, in_other_languages=has_decoder)
    texts, targets = [prompt.text for prompt in prompts], [prompt.target for prompt in prompts]
    tested, trusted = (
        Artifact(where, here, policy, asking.languages_to_send(prompts))
        for where in (place, Place(place.directory))
    )
    embedded, forced, checks = tested.embed(texts), tested.score(texts, targets) if has_decoder else [], []
    if has_decoder and not policy.choices:
        options = plain_greedy(policy.defaults, min(GREEDY_LENGTH, policy.decode_length_limit))
        own, written = (
            OwnChoices(tested, policy, vocabulary, prompts),
            tested.generate(texts, **vars(options)),
        )
        checks.append(own.of_greedy("greedy text", best_texts(written), options))
        # The export's own text has the confident steps, which the targets alone would lack.
        retold = own.scorable(best_texts(written))
        forced, texts, targets = forced + tested.score(texts, retold), texts * 2, targets + retold
    vectors = [Answer([], row["embeddings"]) for row in trusted.embed(texts[: len(prompts)])]
    answers = [
        Answer(row["input_ids"], None, row["target_ids"], row["token_log_probs"], row["top_ids"])
        for row in (trusted.score(texts, targets) if has_decoder else ())
    ]
    if gate := settings.gate:
        measures = quality.of_decoder(answers, forced, [], [], gate) if has_decoder else []
        return [*measures, quality.embeddings(vectors, embedded, gate), *checks]
    measures = [comparison.log_probabilities(answers, forced)] if has_decoder else []
    return [*measures, comparison.embeddings(vectors, embedded), *checks]
