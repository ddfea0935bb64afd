"""The kinds of model. Each module maps a config to an `Architecture`, and names its tensors."""

import re

from t5_export.errors import InputError
from t5_export.sources.formats.json_settings import JsonConfig
from t5_export.sources.huggingface.families import (
    bart,
    longt5,
    m2m,
    marian,
    mbart,
    pegasus,
    t5,
    t5gemma,
    t5gemma2,
)
from t5_export.sources.huggingface.families.family import Family

_BY_MODEL_TYPE = {
    "t5": t5.T5,
    "mt5": t5.MT5,
    "umt5": t5.UMT5,
    "longt5": longt5.LONG_T5,
    "t5gemma": t5gemma.T5_GEMMA,
    "t5gemma2": t5gemma2.T5_GEMMA_2,
    "bart": bart.BART,
    "pegasus": pegasus.PEGASUS,
    "marian": marian.MARIAN,
    "mbart": mbart.MBART,
    "m2m_100": m2m.M2M_100,
}
SUPPORTED = (
    "T5 (with Flan-T5, ByT5, CodeT5, MADLAD, sentence-T5 and GTR), mT5, UMT5, LongT5, T5Gemma, "
    "T5Gemma 2, BART, Pegasus, Marian, mBART, M2M-100 and NLLB-200"
)


def family_of(config: JsonConfig) -> Family:
    # Configs from before 2020 do not name their kind.
    named = re.match(
        r"(U?M?T5|M?Bart|Pegasus|Marian)(For|With|Model|MTModel|EncoderModel)", classes_of(config)
    )
    by_keys = "t5" if "d_kv" in config.values else ""
    model_type = config.text("model_type", named[1].lower() if named else by_keys)
    if model_type not in _BY_MODEL_TYPE:
        kind = f"a {model_type!r} model" if model_type else "no known kind of model"
        raise InputError(
            f"{config.path} describes {kind}, which cannot be exported.\nThese can: {SUPPORTED}."
        )
    return _BY_MODEL_TYPE[model_type]


def classes_of(config: JsonConfig) -> str:
    classes = config.take("architectures", [])
    return " ".join(map(str, classes)) if isinstance(classes, list) else str(classes)
