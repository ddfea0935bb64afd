"""tokenizer_config.json and its older companions. Each key is applied, harmless by a rule, or reported."""

from collections.abc import Mapping
from typing import Any

from t5_export.sources.formats.folder import Folder
from t5_export.sources.huggingface.tokenizers.added_tokens import AddedToken
from t5_export.sources.huggingface.tokenizers.patterns import Json, Unsupported

T5, BYT5, BART, PEGASUS, MARIAN, GENERIC = "T5", "ByT5", "BART", "Pegasus", "Marian", "generic"
LLAMA, BORROWED = "Llama", "borrowed"  # Other models' tokenizers, which are read only from tokenizer.json.
KINDS = {
    "T5Tokenizer": T5,
    "MT5Tokenizer": T5,
    "ByT5Tokenizer": BYT5,
    "BartTokenizer": BART,
    "RobertaTokenizer": BART,
    "PegasusTokenizer": PEGASUS,
    "MarianTokenizer": MARIAN,
    "PreTrainedTokenizer": GENERIC,
    "TokenizersBackend": GENERIC,
    "LlamaTokenizer": LLAMA,
    "BarthezTokenizer": BORROWED,
    "XLMRobertaTokenizer": BORROWED,
}
_CLASS_OF_MODEL = {"bart": "BartTokenizer", "pegasus": "PegasusTokenizer", "marian": "MarianTokenizer"}
# In the order in which transformers numbers those that are new.
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
USUAL_TOKENS: Json = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
_DEFAULTS: dict[str, Json] = {
    T5: USUAL_TOKENS | {"extra_ids": 100},
    BYT5: USUAL_TOKENS | {"extra_ids": 125},
    BART: USUAL_TOKENS
    | {"bos_token": "<s>", "cls_token": "<s>", "sep_token": "</s>", "mask_token": "<mask>"},
    PEGASUS: USUAL_TOKENS | {"mask_token": "<mask_2>", "mask_token_sent": "<mask_1>", "offset": 103},
    MARIAN: USUAL_TOKENS,
    GENERIC: {},
    LLAMA: {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True},
    BORROWED: {},
}
_MOST_SENTINELS = 2**16
_USUAL_LENGTH, _NO_LENGTH = 512, 10**6

_APPLIED = {
    *_ROLES,
    *("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"),
    *("added_tokens_decoder", "extra_ids", "mask_token_sent", "offset", "separate_vocabs"),
    *("tokenizer_class", "backend", "legacy", "add_prefix_space", "split_special_tokens", "truncation_side"),
}
_APPLIED_FOR_LLAMA = ("add_bos_token", "add_eos_token")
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
    "is read only by the slow BPE tokenizer": ("errors",),
    "chooses a punctuation normalizer that transformers never calls": ("source_lang", "target_lang"),
}
_REPORTED = {
    "clean_up_tokenization_spaces": (
        "The tokenizer asks for clean_up_tokenization_spaces, which takes out the space before punctuation. "
        'The export does so only with --gin_param="Decoding.clean_up_spaces = True".'
    ),
    "do_lower_case": (
        "The tokenizer's do_lower_case has no effect in transformers, and none in the export. "
        "If training lower-cased its texts, lower-case the inputs too."
    ),
    "sp_model_kwargs": "The tokenizer's sp_model_kwargs are not applied: an export never samples its pieces.",
    "chat_template": "The tokenizer's chat_template is not applied: send text that is formatted already.",
    "auto_map": "The tokenizer's own code (auto_map) is not run: the export follows its tokenizer_class.",
}


class TokenizerSettings:
    def __init__(self, folder: Folder, config: Mapping[str, Any]) -> None:
        saved = folder.json("tokenizer_config.json")
        self.class_name = class_name(saved, config)
        if self.class_name not in KINDS:
            raise Unsupported(f"it is a {self.class_name}")
        self.kind = KINDS[self.class_name]
        self.is_from_version_5 = "backend" in saved
        self.has_token_table = "added_tokens_decoder" in saved
        if not self.has_token_table:
            saved = _with_token_map(saved, folder.json("special_tokens_map.json"))
        self._saved, self._config = saved, config
        self.values = _DEFAULTS[self.kind] | saved
        table = saved.get("added_tokens_decoder", {})
        declared = {int(key): AddedToken.from_json(entry) for key, entry in table.items()}
        if not self.has_token_table:
            special = {token.content for token in self.special_tokens()}
            for content, token_id in folder.json("added_tokens.json").items():
                declared[token_id] = AddedToken.from_json(content, special=content in special)
        self.declared = dict(sorted(declared.items()))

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
    def listed_special(self) -> list[AddedToken]:
        entries: list[str | Json] = []
        for key in ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"):
            listed = self.values.get(key) or []
            entries += listed.values() if isinstance(listed, dict) else listed
        return [AddedToken.from_json(entry, special=True) for entry in entries]

    def special_tokens(self) -> list[AddedToken]:
        named = {role: self.values[role] for role in _ROLES if self.values.get(role)}
        if self.kind == BART and isinstance(named.get("mask_token"), str):
            named["mask_token"] = {"content": named["mask_token"], "lstrip": True, "normalized": True}
        listed = self.listed_special
        implied = [] if any("<extra_id_" in token.content for token in listed) else self.sentinels
        if self.kind == PEGASUS and not listed:
            implied = [*filter(None, [self.content("mask_token_sent")]), *self.reserved]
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

    def notes(self) -> list[str]:
        values = dict(self._saved)
        notes = [note for key, note in _REPORTED.items() if values.pop(key, None)]
        length = values.pop("model_max_length", None) or values.get("max_len")
        values.pop("max_len", None)
        usual = (_USUAL_LENGTH, self._config.get("max_position_embeddings"))
        if isinstance(length, int | float) and length < _NO_LENGTH and length not in usual:
            notes.append(
                f"The tokenizer's model_max_length, {length:.0f}, is not inherited. "
                f"To cut inputs where truncation=True does, pass --max_input_length={length:.0f}."
            )
        if values.pop("padding_side", None) == "left":
            notes.append("The tokenizer pads on the left. The export answers each text as if it came alone.")
        known = _APPLIED.union(*_HARMLESS.values(), _APPLIED_FOR_LLAMA if self.kind == LLAMA else ())
        if others := sorted(key for key, value in values.items() if key not in known and value is not None):
            notes.append(f"These settings of the tokenizer are not applied: {', '.join(others)}.")
        return notes


def class_name(saved: Json, config: Mapping[str, Any]) -> str:
    by_model = _CLASS_OF_MODEL.get(config.get("model_type", ""), "T5Tokenizer")
    return str(saved.get("tokenizer_class") or config.get("tokenizer_class") or by_model).removesuffix("Fast")


def _with_token_map(saved: Json, token_map: Json) -> Json:
    """The map overrules the config, but their lists are joined."""
    key = "additional_special_tokens"
    return saved | token_map | {key: [*(saved.get(key) or ()), *(token_map.get(key) or ())]}
