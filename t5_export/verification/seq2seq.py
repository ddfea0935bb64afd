"""Verifies a T5 export: picks the oracle, asks it and the reloaded artifact the same, and compares."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from t5_export.artifacts import loading
from t5_export.errors import InputError
from t5_export.models.text import TextModel, require_seq2seq
from t5_export.runtime.instance_key import with_key
from t5_export.runtime.interface import to_rows, without_padding
from t5_export.runtime.options import Options, format_options
from t5_export.system import isolation, resources
from t5_export.system.files import format_size
from t5_export.verification import comparison, prompts, quality
from t5_export.verification.oracles import mesh_oracle, numpy_oracle, transformers_oracle
from t5_export.verification.oracles.question import Answers, Question
from t5_export.verification.report import Check, Report
from t5_export.verification.settings import VerificationSettings

_GREEDY_LENGTH = 20

Calls = Mapping[str, tuple[str, Mapping[str, list[str]]]]  # By label: a signature and its inputs.


def verify(model: TextModel, directory: str, engine: str, settings: VerificationSettings) -> Report:
    policy, is_native = model.policy, engine != "estimator"
    pairs = _pairs(model, settings)
    texts, targets = [text for text, _ in pairs], [target for _, target in pairs]
    is_searched = not policy.defaults.temperature and not (
        is_native and (policy.defaults.is_plain_greedy or settings.gate)
    )
    question = Question(
        prompts=tuple(policy.prefix + text for text in texts),
        targets=tuple(targets),
        greedy_length=min(_GREEDY_LENGTH, policy.decode_length_limit) if is_native else 0,
        options=policy.defaults if is_searched else None,
    )
    if question not in settings.memo:
        oracle, reason = _oracle_for(model, is_native)
        found = isolation.run(oracle, model, question)
        settings.memo[question] = dataclasses.replace(found, caveat=f"{found.caveat} {reason}".strip())
    answers: Answers = settings.memo[question]
    calls = _native_calls(model, texts, question, answers) if is_native else _estimator_calls(texts)
    try:
        replies = isolation.run(_ask_artifact, directory, calls)
    except InputError as error:
        return Report(answers.oracle, (Check("loading", False, str(error).splitlines()[0]),))
    if not is_native:
        checks = comparison.of_estimator(answers.rows, replies)
    elif settings.gate:
        checks = quality.checks(answers.rows, replies, settings.gate)
    else:
        checks = comparison.of_native(answers.rows, replies, require_seq2seq(model))
    return Report(answers.oracle, tuple(checks), answers.caveat)


def _pairs(model: TextModel, settings: VerificationSettings) -> list[tuple[str, str]]:
    pairs = [*prompts.PAIRS, *(prompts.MORE_PAIRS if settings.gate else ())]
    # The last added tokens are the user's own, where there are any.
    if added := [text for text, _ in sorted(model.vocabulary.added_tokens, key=lambda token: token[1])[-4:]]:
        pairs.append((" and ".join(added) + " too", "".join(added)))
    return pairs + [(text, " ".join(text.split()[-12:])) for text in settings.inputs]


def _oracle_for(model: TextModel, is_native: bool) -> tuple[Callable[..., Answers], str]:
    """The oracle, and why it is not the source's own library."""
    if model.mesh:
        needed = mesh_oracle.memory_needed(model)
        if needed <= resources.available_memory() or not is_native:
            return mesh_oracle.answer, ""
        return (
            numpy_oracle.answer,
            f"Mesh-TF was left out, because it would need {format_size(needed)} of memory.",
        )
    if transformers_oracle.is_usable(require_seq2seq(model)):
        return transformers_oracle.answer, ""
    return (
        numpy_oracle.answer,
        "With torch, transformers 4 and enough memory, transformers would be the oracle.",
    )


def _estimator_calls(texts: list[str]) -> Calls:
    return {"default": ("serving_default", {"inputs": texts})}


def _native_calls(model: TextModel, texts: list[str], question: Question, answers: Answers) -> Calls:
    calls = {"embed": ("embed", {"inputs": texts})}
    if not require_seq2seq(model).architecture.decoder_layers:
        return calls

    def generate(count: int, **options: Any) -> tuple[str, dict[str, list[str]]]:
        return "generate", {
            "inputs": texts[:count],
            "options": [format_options(options)] * len(texts[:count]),
        }

    greedy = dataclasses.asdict(Options(max_decode_length=question.greedy_length))
    calls |= {
        "forced": ("score", {"inputs": texts, "targets": list(question.targets)}),
        "own_text": ("score", {"inputs": texts, "targets": [row.greedy_text for row in answers.rows]}),
        "greedy": generate(len(texts), **greedy),
        "default": ("serving_default", {"inputs": texts}),
        "alone": ("serving_default", {"inputs": texts[:1]}),
    }
    if question.options:
        beams = min(question.options.beam_size, model.policy.n_best_limit)
        calls["searched"] = generate(len(texts), n_best=beams)
    return calls


def _ask_artifact(directory: str, calls: Calls) -> dict[str, list[dict[str, Any]]]:
    artifact = loading.load_version(directory)
    replies = {}
    for label, (signature, inputs) in calls.items():
        inputs = with_key(inputs, artifact.signatures[signature].inputs)
        try:
            replies[label] = [without_padding(row) for row in to_rows(artifact.run(signature, inputs))]
        except ValueError as error:
            raise InputError(f"{signature} fails: {error}") from error
    return replies
