"""transformers' fast tokenizer, which tokenizer.json describes, as a `Vocabulary`."""

import re
from collections.abc import Callable, Mapping

from t5_export.runtime.text.vocabulary import UNKNOWN, SpecialTokens, Stage, Vocabulary
from t5_export.sources.huggingface.tokenizers import (
    added_tokens,
    classes,
    decoders,
    models,
    normalizers,
    patterns,
    piece_models,
    words,
)
from t5_export.sources.huggingface.tokenizers.added_tokens import AddedToken
from t5_export.sources.huggingface.tokenizers.classes import BART, BERT, PEGASUS, USUAL_TOKENS
from t5_export.sources.huggingface.tokenizers.patterns import (
    DISARM_MARKERS,
    TEXT_START,
    Json,
    Unsupported,
)
from t5_export.sources.huggingface.tokenizers.settings import TokenizerSettings
from t5_export.sources.notes import Notes

# "version" is the file format's. transformers sets padding, and all of truncation but its side, in each call.
_KNOWN_KEYS = {
    *("added_tokens", "normalizer", "pre_tokenizer", "model", "post_processor", "decoder"),
    *("version", "padding", "truncation"),
}


Ids = Mapping[str | None, int]


class TokenErased(Unsupported):
    """Normalization leaves nothing of an added token."""


def vocabulary(description: Json, settings: TokenizerSettings, notes: Notes) -> Vocabulary:
    model, pieces = description["model"], models.pieces(description["model"])
    _account_for_the_rest(description, notes)
    tokens = _tokens(description, settings, pieces)
    texts = pieces | {token_id: token.content for token_id, token in tokens.items()}
    ids: Ids = {text: index for index, text in texts.items()}
    before, after = _frame(description, settings, ids)
    special = _special(model, settings, ids, after)
    steps = _word_steps(description.get("pre_tokenizer"), settings)
    reads_bytes = any(step["type"] == "ByteLevel" for step in steps)
    splitter = models.splitter(model, reads_bytes, special.unknown)

    normalizing = normalizers.stages(_normalizer(description, settings))
    normalize = normalizers.as_function(normalizing)
    splits_special = settings.values.get("split_special_tokens")
    sought = {i: token for i, token in tokens.items() if not (splits_special and token.special)}
    raw = {token.content: i for i, token in sought.items() if not token.normalized}
    late = _normalized_spellings(sought, normalize)

    first = [DISARM_MARKERS, *([("^", TEXT_START)] if words.needs_text_start(steps) else [])]
    first += added_tokens.fast_rules({spelling: tokens[i] for spelling, i in raw.items()})
    is_line_break_a_token = any(re.search("[\r\n]", content) for content in raw)
    if _reads_graphemes(description) and normalize("a\ra") == normalize("a a") and not is_line_break_a_token:
        first.insert(0, ("\r\n", "\r"))  # These two are one grapheme.
    stages = [Stage(tuple(first)), *normalizing]
    if late:
        late_rules = added_tokens.fast_rules({spelling: tokens[i] for spelling, i in late.items()})
        stages[-1:] = [normalizers.with_rules(stages[-1], late_rules), Stage(())]
    stages[-1] = normalizers.with_rules(stages[-1], [*words.rules(steps), *splitter.rules])
    if splits_special and models.kind(model) == "Unigram":
        # To transformers the unknown token is a piece like any other. SentencePiece never looks for it.
        stages[-1] = normalizers.with_rules(stages[-1], [(patterns.literal(texts[special.unknown]), UNKNOWN)])

    size = max(texts) + 1
    silent = {special.pad, special.end, special.unknown, *before, *after}
    silent |= {i for i, token in tokens.items() if settings.is_silent(token.content)}
    silent |= {i for i, token in tokens.items() if token.special and i in settings.stops}
    decoder = decoders.read(
        description.get("decoder"), ["" if i in silent else texts.get(i, "") for i in range(size)]
    )
    notes += _notes(sought, normalize)
    return Vocabulary(
        "transformers",
        piece_models.serialized(splitter.model),
        size,
        special=special,
        added_tokens=tuple((token.content, i) for i, token in tokens.items()),
        stages=tuple(stages),
        token_ids=tuple((late | raw).items()),
        reads_bytes=reads_bytes,
        piece_ids=splitter.piece_ids,
        spells_whole_words=models.kind(model) == "WordPiece",
        cuts_start=settings.cuts_start(
            (description.get("truncation") or {}).get("direction", "right").lower()
        ),
        opening=tuple(before),
        closing=None if after == [special.end] else tuple(after),
        surfaces=tuple(decoder.surfaces),
        bad_bytes=decoder.bad_bytes,
        output_rules=tuple(decoder.rules),
        # BERT's slow class cleans up unasked, and passes that on to a fast one that is made from it.
        cleans_up_spaces=settings.cleans_up_spaces(
            is_bpe=models.kind(model) == "BPE", default=settings.kind == BERT and "version" not in description
        ),
    )


def _tokens(
    description: Json, settings: TokenizerSettings, pieces: Mapping[int, str]
) -> dict[int, AddedToken]:
    own = [AddedToken.from_json(entry) for entry in description.get("added_tokens", ())]
    listed = [*own, *settings.declared.values()]
    if settings.kind == PEGASUS and not settings.is_from_version_5:
        listed = own  # PegasusTokenizerFast drops the config's table.
    elif not settings.has_token_table and "version" in description:
        listed += own  # The file overrules added_tokens.json.
    ids = {piece: index for index, piece in pieces.items()}
    return added_tokens.number(listed, settings.special_tokens(), ids, len(pieces))


def _normalized_spellings(
    tokens: Mapping[int, AddedToken], normalize: Callable[[str], str]
) -> dict[str, int]:
    spellings: dict[str, int] = {}
    for token_id, token in tokens.items():
        if token.normalized:
            if not (spelling := normalize(token.content)):
                raise TokenErased(f"its added token {token.content!r} is normalized to nothing")
            spellings.setdefault(spelling, token_id)
    return spellings


def _reads_graphemes(description: Json) -> bool:
    steps = patterns.steps(description.get("normalizer"), "normalizers")
    return any(step["type"] == "Precompiled" for step in steps)


def _normalizer(description: Json, settings: TokenizerSettings) -> Json | None:
    found = description.get("normalizer")
    if settings.kind != BERT or not found or found["type"] != "BertNormalizer":
        return found
    # The config overrules the file, even by saying nothing.
    keys = {"lowercase": "do_lower_case", "handle_chinese_chars": "tokenize_chinese_chars"}
    return found | {key: settings.values.get(keys.get(key, key)) for key in (*keys, "strip_accents")}


def _frame(description: Json, settings: TokenizerSettings, ids: Ids) -> tuple[list[int], list[int]]:
    """The ids before each text, and those after it. Some classes overrule the file."""
    if settings.kind in classes.MULTILINGUAL:
        return [], [ids[settings.content("eos_token")]]  # Each row adds its own language.
    if settings.kind in classes.FRAMED_AS_TOLD and not settings.is_from_version_5:
        before, after = (
            [ids[settings.content(f"{role}_token")]] if settings.values.get(f"add_{role}_token") else []
            for role in ("bos", "eos")
        )
        return before, after
    return _processed_frame(description.get("post_processor"))


def _processed_frame(post_processor: Json | None) -> tuple[list[int], list[int]]:
    before: list[int] = []
    after: list[int] = []
    for step in patterns.steps(post_processor, "processors"):
        if step["type"] in ("RobertaProcessing", "BertProcessing"):
            before, after = [step["cls"][1], *before], [*after, step["sep"][1]]
        elif step["type"] == "TemplateProcessing":
            parts = [part.get("SpecialToken") for part in step["single"]]
            ids = [part and step["special_tokens"][part["id"]]["ids"] for part in parts]
            text = ids.index(None)
            before, after = sum(ids[:text], []) + before, sum(ids[text + 1 :], after)
        elif step["type"] != "ByteLevel":  # That one only moves offsets.
            raise Unsupported(f"it finishes each text with a {step['type']} step")
    return before, after


def _special(model: Json, settings: TokenizerSettings, ids: Ids, closing: list[int]) -> SpecialTokens:
    """The end token stands in for one that the tokenizer lacks, since it gives no text either."""
    named = ids.get(settings.content("eos_token"))
    ends = [*closing, named] if len(closing) == 1 else [named, *closing]
    end = next((x for x in (*ends, settings.config.get("eos_token_id")) if isinstance(x, int)), None)
    if end is None:
        raise Unsupported("it has no end token, and config.json names none")
    pad, unknown = (
        ids.get(settings.content(role) or USUAL_TOKENS[role], end) for role in ("pad_token", "unk_token")
    )
    if (models_own := models.unknown_id(model)) is not None:
        unknown = models_own
    return SpecialTokens(pad=pad, unknown=unknown, end=end, start=pad, stops=(end,))


def _word_steps(pre_tokenizer: Json | None, settings: TokenizerSettings) -> list[Json]:
    if pre_tokenizer and pre_tokenizer["type"] == "ByteLevel":
        # The config overrules the file, even by saying nothing. Version 5 leaves a generic tokenizer alone.
        wanted = settings.values.get("add_prefix_space", False)
        if wanted is not None and (settings.kind == BART or not settings.is_from_version_5):
            pre_tokenizer = pre_tokenizer | {"add_prefix_space": wanted}
    return patterns.steps(pre_tokenizer, "pretokenizers")


def _account_for_the_rest(description: Json, notes: Notes) -> None:
    notes.cannot_apply("tokenizer.json", sorted(description.keys() - _KNOWN_KEYS), "which no export knows of")
    if description["model"].get("dropout"):
        notes.cannot_apply("tokenizer.json", ["dropout"], "but an export never splits a word at random")


def _notes(tokens: Mapping[int, AddedToken], normalize: Callable[[str], str]) -> list[str]:
    notes = []
    for token in tokens.values():
        if token.normalized and token.content != " " and normalize(f"a{token.content}a") == normalize("a a"):
            notes.append(
                f"The fast tokenizer cannot tell the added token {token.content!r} from a space, and neither "
                "can the export. If training used the slow one, pass its spiece.model as --vocabulary."
            )
    return notes
