"""Compares an artifact with an oracle. Each family is a module with the `verify` below."""

import importlib

from t5_export.model import Model
from t5_export.verification.report import Report
from t5_export.verification.settings import VerificationSettings


def verify(model: Model, directory: str, engine: str, settings: VerificationSettings) -> Report:
    return importlib.import_module(f"{__name__}.{model.family}").verify(model, directory, engine, settings)
