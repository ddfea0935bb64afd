"""Reads the chat template that was saved with a tokenizer."""

import re
from collections.abc import Mapping
from typing import Any

from t5_export.runtime.api import chat_worker
from t5_export.runtime.api.chat import ChatTemplate
from t5_export.runtime.text.tokenizer import Tokenizer, Vocabulary
from t5_export.sources.formats.folder import Folder
from t5_export.sources.huggingface.tokenizers.settings import ROLES, TokenizerSettings
from t5_export.sources.notes import Notes
from t5_export.system import files

_KEY = "chat_template"
_SPEAKERS = re.compile("system|user|assistant|model|tool", re.IGNORECASE)


def read(
    folder: Folder, config: Mapping[str, Any], vocabulary: Vocabulary, notes: Notes
) -> ChatTemplate | None:
    settings = TokenizerSettings(folder, config)
    path = folder.find(f"{_KEY}.jinja")
    source = files.read_text(path) if path else settings.values.get(_KEY)
    if isinstance(source, list):  # Of named templates. The others are for tools and documents.
        named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
        source = next(named, {}).get("template")
    if not source or notes.is_overruled(where := path or settings.where, _KEY):
        return None
    import jinja2

    try:
        chat_worker.environment().parse(chat_worker.plain_jinja(source))  # Parsing runs none of it.
    except (jinja2.TemplateError, TypeError, RecursionError) as error:
        notes.cannot_apply(where, [_KEY], f"which is not a template ({error})")
    tokens = {role: content for role in ROLES if (content := settings.content(role))}
    # A template need not spell a speaker's mark: many write '<|' + message.role + '|>'.
    marks = [
        text
        for text, _ in vocabulary.added_tokens
        if re.fullmatch(r"<.+>|\[.+\]", text)
        and (text in source or text in tokens.values() or _SPEAKERS.search(text))
    ]
    notes.append("Only the server's chat route applies the chat template. Other inputs are read as they are.")
    return ChatTemplate(source, tuple(tokens.items()), tuple(marks), _frame(vocabulary))


def _frame(vocabulary: Vocabulary) -> tuple[str, str] | None:
    texts, tokenizer = {token: text for text, token in vocabulary.added_tokens}, Tokenizer(vocabulary)
    before, after = ("".join(texts.get(token, "") for token in side) for side in vocabulary.frame)
    is_alike = all(
        tokenizer.pieces(before + x + after) == tokenizer.encode_whole(x) for x in ("a", " a ", "\na\n")
    )
    return (before, after) if is_alike else None
