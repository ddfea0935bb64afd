"""transformers' tokenizer classes, by kind: those of one kind read their files alike."""

from collections.abc import Mapping
from typing import Any

from t5_export.sources.huggingface.tokenizers.patterns import Json, Unsupported

T5, BYT5, BART, PEGASUS, MARIAN = "T5", "ByT5", "BART", "Pegasus", "Marian"
MBART, MBART_50, NLLB, M2M = "mBART", "mBART-50", "NLLB", "M2M-100"
BERT, GPT_2, XLM_R, BARTHEZ, BARTPHO = "BERT", "GPT-2", "XLM-RoBERTa", "BARThez", "BARTpho"
GEMMA = "Gemma"
# These are read only from tokenizer.json.
LLAMA, NEOX, GENERIC = "Llama", "GPT-NeoX", "generic"

MULTILINGUAL = (MBART, MBART_50, NLLB, M2M)  # Each text is framed by its language's token.
FRAMED_AS_TOLD = (LLAMA, GEMMA, NEOX)  # By add_bos_token and add_eos_token.
FAIRSEQ = (MBART, MBART_50, NLLB, XLM_R)  # <s>, <pad>, </s> and <unk> come before SentencePiece's own.

_CLASSES = {
    T5: "T5 MT5",
    BYT5: "ByT5",
    BART: "Bart Roberta LED Longformer Mvp",
    PEGASUS: "Pegasus",
    MARIAN: "Marian",
    MBART: "MBart",
    MBART_50: "MBart50",
    NLLB: "Nllb",
    M2M: "M2M100",
    BERT: "Bert DistilBert Electra ConvBert MobileBert SqueezeBert",
    GPT_2: "GPT2",
    XLM_R: "XLMRoberta",
    BARTHEZ: "Barthez",
    BARTPHO: "Bartpho",
    LLAMA: "Llama",
    GEMMA: "Gemma",
    NEOX: "GPTNeoX",
    GENERIC: "PreTrained Albert BigBird Camembert Deberta DebertaV2 FNet Qwen2 Reformer RemBert XGLM XLNet",
}
_KINDS = {f"{name}Tokenizer": kind for kind, names in _CLASSES.items() for name in names.split()}
_KINDS["TokenizersBackend"] = GENERIC
_CLASS_OF_MODEL = {
    "bart": "Bart",
    "pegasus": "Pegasus",
    "marian": "Marian",
    "mbart": "MBart",
    "m2m_100": "M2M100",
    "t5gemma": "Gemma",
    "t5gemma2": "Gemma",
}

USUAL_TOKENS: Json = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
_FAIRSEQ_TOKENS = USUAL_TOKENS | {"bos_token": "<s>", "cls_token": "<s>", "sep_token": "</s>"}
_END_OF_TEXT = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
DEFAULTS: dict[str, Json] = {
    T5: USUAL_TOKENS | {"extra_ids": 100},
    BYT5: USUAL_TOKENS | {"extra_ids": 125},
    PEGASUS: USUAL_TOKENS | {"mask_token": "<mask_2>", "mask_token_sent": "<mask_1>", "offset": 103},
    MARIAN: USUAL_TOKENS,
    **dict.fromkeys((BART, BARTHEZ, BARTPHO, *FAIRSEQ), _FAIRSEQ_TOKENS | {"mask_token": "<mask>"}),
    M2M: USUAL_TOKENS | {"bos_token": "<s>", "sep_token": "</s>", "language_codes": "m2m100"},
    BERT: {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
    | {"do_lower_case": True, "tokenize_chinese_chars": True},
    GPT_2: _END_OF_TEXT,
    LLAMA: {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True},
    GEMMA: {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad")} | {"add_bos_token": True},
    NEOX: _END_OF_TEXT,
    GENERIC: {},
}


def name_of(saved: Json, config: Mapping[str, Any]) -> str:
    by_model = _CLASS_OF_MODEL.get(config.get("model_type", ""), "T5") + "Tokenizer"
    return str(saved.get("tokenizer_class") or config.get("tokenizer_class") or by_model).removesuffix("Fast")


def kind_of(name: str) -> str:
    if name not in _KINDS:
        raise Unsupported(
            f"it is a {name}, which may do more than its files say. If its tokenizer.json says it all, "
            "set tokenizer_class to PreTrainedTokenizerFast in tokenizer_config.json"
        )
    return _KINDS[name]
