"""Compares an artifact with an oracle. Each family is a module with the `verify` below."""

from t5_export.models.base import Model
from t5_export.models.elmo import ElmoModel
from t5_export.models.text import TextModel
from t5_export.verification import elmo, seq2seq
from t5_export.verification.report import Report
from t5_export.verification.settings import VerificationSettings


def verify(model: Model, directory: str, engine: str, settings: VerificationSettings) -> Report:
    if isinstance(model, ElmoModel):
        return elmo.verify(model, directory, engine, settings)
    assert isinstance(model, TextModel)
    return seq2seq.verify(model, directory, engine, settings)
