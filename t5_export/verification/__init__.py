"""Compares an artifact with an oracle: an independent computation of the checkpoint's answers."""

import contextlib

from t5_export.artifacts.manifest import Engine
from t5_export.models.base import Model
from t5_export.models.elmo import ElmoModel
from t5_export.models.text import TextModel
from t5_export.verification.elmo import ElmoVerifier
from t5_export.verification.report import Report
from t5_export.verification.seq2seq import TextVerifier
from t5_export.verification.settings import VerificationSettings
from t5_export.verification.verifier import Verifier


def verifier_for(model: Model, settings: VerificationSettings) -> Verifier:
    if isinstance(model, ElmoModel):
        return ElmoVerifier(model, settings)
    assert isinstance(model, TextModel)
    return TextVerifier(model, settings)


def verify(model: Model, directory: str, engine: str, settings: VerificationSettings) -> Report:
    """For an artifact that is already written."""
    with contextlib.closing(verifier_for(model, settings)) as verifier:
        return verifier.verify(directory, Engine(engine))
