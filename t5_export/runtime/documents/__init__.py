"""Translates whole documents: sentence by sentence, with their markup and placeholders kept."""

from .formats import FORMATS, format_of
from .translator import Doubt, Translator

__all__ = ["FORMATS", "Doubt", "Translator", "format_of"]
