"""Finds a Mesh-TF or T5X model's vocabulary. Its checkpoint does not hold one, and its config only points."""

import contextlib
import dataclasses
import hashlib
import os
import re
from collections.abc import Sequence
from typing import Any

from t5_export.errors import InputError
from t5_export.mesh_tf import tasks
from t5_export.mesh_tf.tasks import VocabularySpec
from t5_export.runtime.text.vocabulary import BYTE_IDS, SpecialTokens, Vocabulary
from t5_export.sources.formats import hub
from t5_export.sources.formats.gin_syntax import Binding
from t5_export.sources.mesh.operative_config import last_value, references_in
from t5_export.sources.notes import Notes
from t5_export.sources.request import SourceRequest
from t5_export.system import files, isolation

_SENTINELS = 100
# The SHA-256 of T5's own file, to which t5.data.get_default_vocabulary() adds those sentinels.
_T5S_PIECES = "d60acb128cf7b7f2536e8f38a5b18a05535c9e14c7a355904270e15b0945ea86"
_BYTES, _BYT5_ROWS = "bytes", 384
_SUFFIXES, _HUB_FILE = (".model", ".spm"), "spiece.model"
_USUAL_ARGUMENTS = {"reverse_extra_ids": True, "normalizer_spec_overrides": None}
_WORD_START = "\u2581"
_TASK_TAKERS = ("get_vocabulary", "get_sentencepiece_model_path", "mesh_train_dataset_fn")


@dataclasses.dataclass(frozen=True)
class _Standard:
    name: str
    pattern: str  # Of its paths in T5's bucket.
    repository: str  # Where the hub has the same file.
    rows: int


_STANDARD = (
    _Standard("T5's", r"gs://t5-data/vocabs/cc_all\.32000(\.100extra)?/.*", "google-t5/t5-small", 32_128),
    _Standard("mT5's", r"gs://t5-data/vocabs/mc4\.250000(\.100extra)?/.*", "google/mt5-small", 250_112),
)


@dataclasses.dataclass(frozen=True)
class Found:
    sentencepiece_model: bytes | None  # As in the file. None is bytes.
    extra_ids: int | None  # None where nothing says how many sentinels follow the pieces.
    path: str | None = None
    notes: tuple[str, ...] = ()

    def with_sentinels_for(self, rows: int | None, notes: Notes) -> "Found":
        """seqio adds none unasked and t5 adds 100. An embedding's spare rows may be sentinels or padding."""
        if self.extra_ids is not None or self.sentencepiece_model is None:
            return self
        count = 0
        if rows is None or len(_processor(self.sentencepiece_model, self.path)) + _SENTINELS <= rows:
            count = _SENTINELS
            if hashlib.sha256(self.sentencepiece_model).hexdigest() != _T5S_PIECES:
                notes.ask("how many sentinels the vocabulary has", "SentencePieceVocabulary.extra_ids", count)
        return dataclasses.replace(self, extra_ids=count)

    def vocabulary(self) -> Vocabulary:
        """With the sentinels that seqio adds: pieces of their own, numbered downward from the last id."""
        from sentencepiece import sentencepiece_model_pb2

        if self.sentencepiece_model is None:
            return Vocabulary("mesh", None, BYTE_IDS + (self.extra_ids or 0))
        pieces = _processor(self.sentencepiece_model, self.path)
        if (end := pieces.eos_id()) < 1:
            raise InputError(
                f"{self.path or 'the vocabulary'} has no end token, or gives it the id of padding, 0.\n"
                "Pass the vocabulary that the model was trained with as --vocabulary."
            )
        model = sentencepiece_model_pb2.ModelProto.FromString(self.sentencepiece_model)
        for index in reversed(range(self.extra_ids or 0)):
            kind = model.SentencePiece.USER_DEFINED
            model.pieces.add(piece=f"{_WORD_START}<extra_id_{index}>", score=0.0, type=kind)
        # The decoder starts from 0, whichever piece that is. As padding it must give no text.
        pad = 0 if pieces.is_control(0) else end
        special = SpecialTokens(pad=pad, unknown=pieces.unk_id(), end=end, start=0, stops=(end,))
        return Vocabulary("mesh", model.SerializeToString(), len(model.pieces), special)

    def mesh_vocabulary(self) -> Vocabulary:
        """Mesh-TF knows only T5's ids for padding and the end, where T5X takes the vocabulary's."""
        found, usual = self.vocabulary(), SpecialTokens()
        if found.special.end != usual.end:
            raise InputError(
                f"{self.path or 'the vocabulary'} ends a text with id {found.special.end}, "
                f"but Mesh-TF stops at id {usual.end}.\nPass the vocabulary that the model was trained with, "
                "made with --pad_id=0 --eos_id=1 --unk_id=2."
            )
        return dataclasses.replace(found, special=dataclasses.replace(usual, unknown=found.special.unknown))


def task_name(bindings: Sequence[Binding]) -> str | None:
    """`bindings` include the definitions of macros."""
    name = last_value(bindings, _TASK_TAKERS, "mixture_or_task_name")
    name = name if isinstance(name, str) else last_value(bindings, ["MIXTURE_NAME"], "")
    return name if isinstance(name, str) else None


def is_standard(spec: VocabularySpec) -> bool:
    return any(re.fullmatch(standard.pattern, spec.path or "") for standard in _STANDARD)


def fits_standard(spec: VocabularySpec, rows: int | None) -> bool:
    return any(re.fullmatch(x.pattern, spec.path or "") and x.rows == rows for x in _STANDARD)


def require_usual(bindings: Sequence[Binding], notes: Notes) -> None:
    for binding in (binding for binding in bindings if binding.configurable == "SentencePieceVocabulary"):
        if binding.value != _USUAL_ARGUMENTS.get(binding.argument, binding.value):
            otherwise = "Save the vocabulary's sp_model to a file as well, and pass that as --vocabulary."
            notes.cannot_apply(binding.location, [binding.argument], "which changes the ids", otherwise)


def find(
    request: SourceRequest,
    directory: str,
    bindings: Sequence[Binding],
    rows: int | None,
    registered: VocabularySpec | None = None,
) -> Found:
    """From the flag, the config, the task or the directory. Never from its size alone, which many share.

    `registered` is the vocabulary that the caller has found named, such as that of a task at hand.
    """
    extra_ids = last_value(bindings, ["SentencePieceVocabulary"], "extra_ids")
    if extra_ids is None and type(inherited := last_value(bindings, ["Vocabulary"], "extra_ids")) is int:
        extra_ids = inherited  # Early releases of t5 bound it on the base class.
    if extra_ids is not None and not (type(extra_ids) is int and 0 <= extra_ids <= (rows or 2**20)):
        raise InputError(f"SentencePieceVocabulary.extra_ids cannot be {extra_ids!r:.80}.\nT5's is 100.")
    if request.vocabulary:
        return _as_given(request.vocabulary, extra_ids)
    task = task_name(bindings)
    spec = _from_config(bindings, extra_ids) or registered
    notes = []
    if spec is None and task and request.module_imports:
        spec = isolation.run(tasks.vocabulary_after_imports, request.module_imports, task)
        if spec is None:
            notes.append(f"--module_import did not register the task {task!r}.")
    found = from_spec(spec, directory) if spec else _from_directory(directory, extra_ids)
    found = found or _of_t5s_own_task(task, directory, rows)
    if found is None:
        raise _unknown(directory, task, rows)
    return dataclasses.replace(found, notes=(*notes, *found.notes))


def _from_config(bindings: Sequence[Binding], extra_ids: int | None) -> VocabularySpec | None:
    named = repr(list(references_in(last_value(bindings, ["run"], "vocabulary"))))
    if "ByteVocabulary" in named:
        return VocabularySpec(is_bytes=True, extra_ids=0)
    if re.search("t2t_vocabulary|tfds_vocabulary|separate_vocabularies", named):
        raise InputError(
            f"the model's vocabulary is {named[1:-1]}, and an export takes one SentencePiece or bytes.\n"
            "If it is a single SentencePiece file after all, pass that as --vocabulary."
        )
    path = last_value(bindings, ["SentencePieceVocabulary"], "sentencepiece_model_file")
    return VocabularySpec(path=path, extra_ids=extra_ids) if isinstance(path, str) else None


def from_spec(spec: VocabularySpec, directory: str) -> Found:
    if spec.is_bytes or spec.content is not None:
        return Found(spec.content, spec.extra_ids or 0, notes=spec.notes)
    assert spec.path is not None
    # A file of this name has the sentinels in it, and a copy that stands in for it may lack them.
    extra_ids = _SENTINELS if ".100extra" in spec.path else spec.extra_ids
    # A config does not get to send us to a bucket, unless the model is in one anyway.
    may_look = not files.is_remote(spec.path) or spec.path.split(":")[0] == directory.split(":")[0]
    may_look |= spec.is_from_task and not is_standard(spec)
    if may_look and _is_file(spec.path):
        return _from_file(spec.path, extra_ids, *spec.notes)
    if _is_file(beside := os.path.join(directory, re.split(r"[/\\]", spec.path)[-1])):
        return _from_file(beside, extra_ids, f"The vocabulary is {beside}, in place of {spec.path}.")
    for standard in _STANDARD:
        if re.fullmatch(standard.pattern, spec.path):
            note = f"The vocabulary is the hub's copy, in {standard.repository}, of {spec.path}."
            return _from_hub(standard, extra_ids, note)
    if found := _from_directory(directory, extra_ids):
        return found
    raise InputError(
        f"the model's vocabulary, {spec.path}, is out of reach.\n"
        "Pass that path or a copy of the file as --vocabulary, or put it in the model directory."
    )


def _from_directory(directory: str, extra_ids: int | None) -> Found | None:
    names = [name for name in files.list_dir(directory) if name.endswith(_SUFFIXES)]
    paths = [path for name in names if _is_file(path := os.path.join(directory, name))]
    if len({files.read_bytes(path) for path in paths}) > 1:
        raise InputError(
            f"{directory} holds several vocabularies: {', '.join(names)}.\nChoose one with --vocabulary."
        )
    return _from_file(paths[0], extra_ids, f"The vocabulary is {paths[0]}.") if paths else None


def _of_t5s_own_task(task: str | None, directory: str, rows: int | None) -> Found | None:
    """The published checkpoints name only a task, such as all_mix."""
    if not task or rows != _STANDARD[0].rows:
        return None
    spec = isolation.run(tasks.vocabulary_after_imports, ("t5.data.mixtures",), task)
    return from_spec(spec, directory) if spec else None


def _unknown(directory: str, task: str | None, rows: int | None) -> InputError:
    of_task = f", or the module that registers the task {task!r} as --module_import" if task else ""
    likely = {standard.rows: (standard.name, standard.repository) for standard in _STANDARD}
    name, flag = {**likely, _BYT5_ROWS: ("ByT5's", _BYTES)}.get(rows or 0, ("", ""))
    return InputError(
        f"nothing in {directory} says which vocabulary the model has.\n"
        f"Pass its SentencePiece file as --vocabulary{of_task}."
        + (f" If it is {name} own, which has this size, pass --vocabulary={flag}." if name else "")
    )


def _as_given(given: str, extra_ids: int | None) -> Found:
    if _is_file(given):
        return _from_file(given, extra_ids)
    if given == _BYTES:
        return Found(None, extra_ids or 0)
    if files.is_dir(given) and (found := _from_directory(given, extra_ids)):
        return found
    if files.exists(given) or not hub.is_name(given) or given.endswith(_SUFFIXES):
        raise InputError(
            f"{given} is not a SentencePiece file, and holds none.\n"
            f"Give --vocabulary such a file, the hub name of a model that has it, or the word {_BYTES}."
        )
    return _from_file(hub.download_file(given, _HUB_FILE), extra_ids)


def _from_hub(standard: _Standard, extra_ids: int | None, note: str) -> Found:
    try:
        path = hub.download_file(f"{standard.repository}@main", _HUB_FILE)
    except InputError as error:
        raise InputError(
            f"the model needs {standard.name} standard vocabulary, and {str(error).splitlines()[0]}\n"
            f"Copy spiece.model from {standard.repository} on the hub, and pass it as --vocabulary."
        ) from error
    return _from_file(path, extra_ids, note)


def _from_file(path: str, extra_ids: int | None, *notes: str) -> Found:
    content = files.read_bytes(path)
    pieces = _processor(content, path)
    has_sentinels = pieces.piece_to_id(f"{_WORD_START}<extra_id_0>") != pieces.unk_id()
    return Found(content, 0 if has_sentinels else extra_ids, path, notes)


def _processor(content: bytes, path: str | None) -> Any:
    import sentencepiece

    with contextlib.suppress(RuntimeError):
        if content:
            return sentencepiece.SentencePieceProcessor(model_proto=content)
    raise InputError(
        f"{path} is not a SentencePiece model, or is cut short.\n"
        "Pass the .model file, not the .vocab one or a Git LFS pointer, as --vocabulary."
    )


def _is_file(path: str) -> bool:
    try:
        return (
            files.exists(path) and not files.is_dir(path) if files.is_remote(path) else os.path.isfile(path)
        )
    except OSError:
        return False
