"""Checks a model's translations, and says why a person should read one."""

import enum


class Reason(enum.StrEnum):
    """Why a sentence is doubted, the gravest first."""

    MARKUP = "its translation would change the markup"
    NOTHING = "the model wrote nothing that is usable"
    UNREADABLE = "the model cannot read some of its letters"
