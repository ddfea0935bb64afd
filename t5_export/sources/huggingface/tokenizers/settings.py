"""tokenizer_config.json and its older companions. A key is applied, harmless, or stops the export."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from t5_export.sources.formats.folder import Folder
from t5_export.sources.huggingface.tokenizers import classes, language_codes
from t5_export.sources.huggingface.tokenizers.added_tokens import AddedToken
from t5_export.sources.huggingface.tokenizers.classes import (
    BART,
    BERT,
    BYT5,
    MBART,
    MBART_50,
    NLLB,
    PEGASUS,
    T5,
)
from t5_export.sources.huggingface.tokenizers.patterns import Json
from t5_export.sources.notes import Notes

# In the order in which transformers numbers those that are new.
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_MOST_SENTINELS = 2**16
_LANGUAGE_TOKEN = re.compile(r"[a-z]{2,3}_([A-Z]{2}|[A-Z][a-z]{3})|__[a-z]{2,3}__")
_CLEANS_UP_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"

_APPLIED = {
    *ROLES,
    *("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"),
    *("added_tokens_decoder", "extra_ids", "mask_token_sent", "offset", "separate_vocabs"),
    *("tokenizer_class", "backend", "legacy", "add_prefix_space", "split_special_tokens", "truncation_side"),
    *("clean_up_tokenization_spaces", _CLEANS_UP_BPE, "source_lang", "target_lang", "src_lang", "tgt_lang"),
    *("chat_template", "legacy_behaviour", "language_codes", "tokenize_chinese_chars", "strip_accents"),
}
_HARMLESS = {
    "says where the files came from": (
        *("name_or_path", "is_local", "local_files_only", "special_tokens_map_file", "tokenizer_file"),
        *(
            "full_tokenizer_file",
            "vocab_file",
            "merges_file",
            "target_vocab_file",
            "source_spm",
            "target_spm",
            "spm_file",
            "monolingual_vocab_file",
        ),
        *("vocab", "processor_class", "transformers_version", "use_fast", "from_slow", "cache_dir"),
        *("revision", "token", "use_auth_token", "trust_remote_code"),
    ),
    "is left over from one call, and transformers sets it anew for each": (
        *("max_length", "stride", "truncation_strategy", "truncation", "padding", "pad_to_multiple_of"),
        "return_tensors",
    ),
    "shapes outputs that an export does not have": (
        *("model_input_names", "pad_token_type_id", "trim_offsets", "return_token_type_ids"),
    ),
    "is read only by decode() or chat methods, whose conventions an export does not take": (
        *("spaces_between_special_tokens", "use_default_system_prompt"),
    ),
    "repeats what tokenizer.json says": ("unk_id",),
    "names a token for images, which is listed too": ("boi_token", "eoi_token", "image_token"),
    "is read only by the slow BPE tokenizer": ("errors",),
    "is read only by BERT's slow tokenizer": ("do_basic_tokenize", "never_split"),
    "is applied for the classes that read it": ("do_lower_case", "add_bos_token", "add_eos_token"),
    "only cuts and pads a batch, where an export answers each text whole and as if alone": (
        *("model_max_length", "max_len", "padding_side"),
    ),
    "sizes the embedding, which shows it": ("num_madeup_words",),
}
_NOT_APPLIED = {
    "sp_model_kwargs": "but an export always takes SentencePiece's best split, as it is",
    "auto_map": "which names code of its own, and a checkpoint's code is never run",
}


class TokenizerSettings:
    def __init__(self, folder: Folder, config: Mapping[str, Any]) -> None:
        saved = folder.json("tokenizer_config.json")
        self.where = folder.find("tokenizer_config.json") or folder.name
        self.class_name = classes.name_of(saved, config)
        self.kind = classes.kind_of(self.class_name)
        self.is_from_version_5 = "backend" in saved
        self.has_token_table = "added_tokens_decoder" in saved
        if not self.has_token_table:
            saved = _with_token_map(saved, folder.json("special_tokens_map.json"))
        self._saved, self.config = saved, config
        self.values = classes.DEFAULTS[self.kind] | saved
        table = saved.get("added_tokens_decoder", {})
        declared = {int(key): AddedToken.from_json(entry) for key, entry in table.items()}
        if not self.has_token_table:
            special = {token.content for token in self.special_tokens()}
            for content, token_id in folder.json("added_tokens.json").items():
                declared[token_id] = AddedToken.from_json(content, special=content in special)
        self.declared = dict(sorted(declared.items()))

    @property
    def stops(self) -> list[Any]:
        """The ids that end an output, such as that of Gemma's <end_of_turn>."""
        ids = self.config.get("eos_token_id")
        return ids if isinstance(ids, list) else [ids]

    def content(self, role: str) -> str | None:
        entry = self.values.get(role)
        return AddedToken.from_json(entry).content if entry else None

    @property
    def sentinels(self) -> list[str]:
        count = self.values["extra_ids"] if self.kind in (T5, BYT5) else 0
        return [f"<extra_id_{number}>" for number in range(min(count, _MOST_SENTINELS))]

    @property
    def reserved(self) -> list[str]:
        """Pegasus's ids between the masks and its SentencePiece pieces."""
        return [f"<unk_{number}>" for number in range(2, min(self.values["offset"], _MOST_SENTINELS))]

    @property
    def built_in_languages(self) -> tuple[str, ...]:
        """The language tokens that the class has, whatever its files say."""
        if self.kind == classes.M2M:
            return tuple(f"__{code}__" for code in language_codes.M2M[self.values["language_codes"]])
        if self.kind == NLLB:
            return () if self.listed_special else language_codes.NLLB_200
        return {MBART: language_codes.MBART_25, MBART_50: language_codes.MBART_50}.get(self.kind, ())

    @property
    def last_pieces(self) -> tuple[str, ...]:
        """What a class in fairseq's order numbers next after SentencePiece's pieces."""
        if self.kind != NLLB:
            return (*self.built_in_languages, "<mask>")
        if self.has_token_table or self.is_from_version_5:
            return ()
        # Up to 4.33 no ids were saved, and the mask came last. Later releases load such files with it first.
        numbered = {token.content for token in self.declared.values()}
        added = [x.content for x in self.listed_special if x.content in self._roleless - numbered]
        return (*dict.fromkeys([*language_codes.NLLB_200, *added]), "<mask>")

    @functools.cached_property
    def _roleless(self) -> set[str]:
        """The special tokens that are not the end, the mask or the like."""
        special = [*self.listed_special, *(token for token in self.declared.values() if token.special)]
        return {token.content for token in special} - set(map(self.content, ROLES))

    def is_language(self, content: str, opens_outputs: bool = False) -> bool:
        """Fine-tuning adds languages as special tokens. One in brackets counts if outputs start with it."""
        if self.kind not in classes.MULTILINGUAL:
            return False
        if content in self._roleless and (opens_outputs or not content.startswith(("<", "["))):
            return True
        named = (self.values.get("src_lang"), self.values.get("tgt_lang"))
        return content in named or bool(_LANGUAGE_TOKEN.fullmatch(content))

    def is_silent(self, content: str) -> bool:
        """Whether this token gives no text. Of the masks, only those that an export has always written do."""
        roles = ["bos_token", "eos_token", "unk_token", "pad_token"]
        if self.kind in (BERT, *classes.MULTILINGUAL):
            roles.append("mask_token")
        return self.is_language(content) or content in map(self.content, roles)

    @property
    def listed_special(self) -> list[AddedToken]:
        entries: list[str | Json] = []
        for key in ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"):
            listed = self.values.get(key) or []
            entries += listed.values() if isinstance(listed, dict) else listed
        return [AddedToken.from_json(entry, special=True) for entry in entries]

    def special_tokens(self) -> list[AddedToken]:
        named = {role: self.values[role] for role in ROLES if self.values.get(role)}
        takes_space = self.kind in (BART, classes.BARTHEZ, classes.BARTPHO, *classes.FAIRSEQ)
        if takes_space and isinstance(named.get("mask_token"), str):
            named["mask_token"] = {
                "content": named["mask_token"],
                "lstrip": True,
                "normalized": self.kind != MBART,
            }
        listed = self.listed_special
        implied = [] if any("<extra_id_" in token.content for token in listed) else self.sentinels
        if self.kind == PEGASUS and not listed:
            implied = [*filter(None, [self.content("mask_token_sent")]), *self.reserved]
        if self.kind in classes.FAIRSEQ:
            implied = list(self.built_in_languages)
        return [
            *(AddedToken.from_json(entry, special=True) for entry in named.values()),
            *listed,
            *(AddedToken(content, special=True) for content in implied),
        ]

    def cuts_start(self, default: str = "right") -> bool:
        side = self.values.get("truncation_side") or default
        if side not in ("left", "right"):
            raise ValueError(f"truncation_side is {side!r:.40}")
        return side == "left"

    def cleans_up_spaces(self, is_bpe: bool = False, default: bool = False) -> bool:
        """Version 5 leaves the text of a BPE model alone."""
        if is_bpe and self.is_from_version_5 and not self.values.get(_CLEANS_UP_BPE):
            return False
        return bool(self.values.get("clean_up_tokenization_spaces", default))

    def account_for_the_rest(self, notes: Notes) -> None:
        values = dict(self._saved)
        for key, why in _NOT_APPLIED.items():
            if values.pop(key, None):
                notes.cannot_apply(self.where, [key], why)
        known = _APPLIED.union(*_HARMLESS.values())
        if others := sorted(key for key, value in values.items() if key not in known and value is not None):
            notes.append(
                f"{self.where} sets {', '.join(others)}, which changes no id in transformers either."
            )


def _with_token_map(saved: Json, token_map: Json) -> Json:
    """The map overrules the config, but their lists are joined."""
    key = "additional_special_tokens"
    return saved | token_map | {key: [*(saved.get(key) or ()), *(token_map.get(key) or ())]}
