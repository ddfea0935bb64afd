"""Translates whole documents: sentence by sentence, with their markup and placeholders kept."""

from .formats import FORMATS, SUFFIXES
from .translator import Doubt, Translator

__all__ = ["FORMATS", "SUFFIXES", "Doubt", "Translator"]
