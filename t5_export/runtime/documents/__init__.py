"""Translates whole documents: sentence by sentence, with their markup and placeholders kept."""

from .formats import FORMATS, format_of
from .translator import Translator

__all__ = ["FORMATS", "Translator", "format_of"]
