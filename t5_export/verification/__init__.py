"""Compares an artifact with an oracle: an independent computation of the checkpoint's answers."""

import contextlib

from t5_export.artifacts.manifest import Engine
from t5_export.models.base import SourceModel
from t5_export.models.elmo import ElmoModel
from t5_export.models.text import TextModel
from t5_export.sources.huggingface import reader as huggingface_reader
from t5_export.sources.request import SourceRequest
from t5_export.sources.t5x import reader as t5x_reader
from t5_export.system import isolation
from t5_export.verification.elmo import ElmoVerifier
from t5_export.verification.report import Report
from t5_export.verification.seq2seq import TextVerifier
from t5_export.verification.settings import VerificationSettings
from t5_export.verification.verifier import Verifier


def start_ahead(request: SourceRequest, oracle: str) -> isolation.Worker:
    """A worker that imports the likely oracle's library, which takes longer than reading the source."""
    if oracle == "numpy":
        return isolation.start()
    if huggingface_reader.recognizes(request):
        return isolation.start("t5_export.verification.oracles.transformers_asking")
    if t5x_reader.recognizes(request):
        return isolation.start("transformers.models.t5.modeling_t5")
    return isolation.start("tensorflow")


def verifier_for(
    model: SourceModel, settings: VerificationSettings, head_start: isolation.Worker | None = None
) -> Verifier:
    if isinstance(model, ElmoModel):
        return ElmoVerifier(model, settings, head_start)
    assert isinstance(model, TextModel)
    return TextVerifier(model, settings, head_start)


def verify(model: SourceModel, directory: str, engine: str, settings: VerificationSettings) -> Report:
    """For an artifact that is already written."""
    with contextlib.closing(verifier_for(model, settings)) as verifier:
        return verifier.verify(directory, Engine(engine))
