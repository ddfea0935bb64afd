"""Whole documents, over any model: translated with their markup kept, or summarized at any length."""

from .formats import FORMATS, SUFFIXES
from .summaries import Summarizer
from .translator import Doubt, Translator

__all__ = ["FORMATS", "SUFFIXES", "Doubt", "Summarizer", "Translator"]
