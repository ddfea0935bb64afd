"""How a row's languages are understood, in Python and in a graph alike."""

import contextlib
import dataclasses
import json

import pytest
import tensorflow as tf

import t5_export
from t5_export.errors import InputError
from t5_export.exporters.saved_model.native import faults
from t5_export.exporters.saved_model.native.languages import GraphLanguages
from t5_export.models import decoding, language_names
from t5_export.runtime.api.errors import OptionError
from t5_export.runtime.api.languages import Languages, Pair
from t5_export.runtime.api.typed_json import from_json
from t5_export.runtime.text.vocabulary import SpecialTokens
from t5_export.sources.huggingface.tokenizers import language_codes
from tests.builders import families, huggingface
from tests.builders.tokenizers import edit
from tests.columns import run
from tests.sources.huggingface.original import Original


def with_tokens(codes):
    return Languages(language_names.named({code: token for token, code in enumerate(codes, 100)}))


def with_pairs(*pairs, **fields):
    codes = [code for pair in pairs for code in pair[:2] if code]
    return Languages(language_names.named(dict.fromkeys(codes)), tuple(Pair(*x) for x in pairs), **fields)


NLLB, MBART_50, M2M = map(
    with_tokens, (language_codes.NLLB_200, language_codes.MBART_50, language_codes.M2M["m2m100"])
)
T5 = with_pairs(("en", "de", "to German: "), ("en", "fr", "to French: "), ("fr", "de", "from French: "))
TAGGED = with_pairs(
    *(("", code, f">>{code}<< ") for code in ("deu", "fra", "cmn_Hans", "cmn_Hant")), is_tagged=True
)
BILINGUAL = with_pairs(("en", "de", ""))


@pytest.mark.parametrize(
    ("languages", "spellings", "code"),
    [
        (NLLB, ["deu_Latn", "de", "DE", "deu", "ger", "German", " deu-latn "], "deu_Latn"),
        (NLLB, ["ar", "arb", "arb_Arab"], "arb_Arab"),
        (NLLB, ["zh-Hans", "zh_hans", "Chinese (Simplified)"], "zho_Hans"),
        (NLLB, ["twi"], "twi_Latn"),
        (MBART_50, ["en", "eng", "en_xx", "English"], "en_XX"),
        (M2M, ["__tl__", "tl", "fil"], "tl"),
        (TAGGED, [">>deu<<", "deu", "de"], "deu"),
    ],
)
def test_a_language_has_many_spellings(languages, spellings, code):
    assert {languages.find(spelling, "target").code for spelling in spellings} == {code}


@pytest.mark.parametrize(
    ("languages", "codes"),
    [
        (NLLB, {"de-DE": "deu_Latn", "es-419": "spa_Latn", "ko-KR": "kor_Hang", "ar-EG": "arb_Arab"}),
        (NLLB, {"zh-TW": "zho_Hant", "zh-SG": "zho_Hans", "zh-Hans-HK": "zho_Hans", "zh-HK": "zho_Hant"}),
        (NLLB, {"sr-RS": "srp_Cyrl", "sr-ME": None, "sr-Latn": None, "pa-PK": None, "de-Cyrl-DE": None}),
        (MBART_50, {"pt-BR": "pt_XX", "zh-Hans": "zh_CN", "zh-Hant": None, "zh-TW": None, "xx-DE": None}),
        (M2M, {"zh-Hans": "zh", "zh_cn": "zh", "zh-TW": None, "deu_Latn": "de", "ja-JP": "ja"}),
        (T5, {"de-AT": "de", "fr-Latn-CA": "fr", "de-Cyrl": None, "de-": None}),
        (TAGGED, {"zh-CN": "cmn_Hans", "zh-TW": "cmn_Hant", "de-CH": "deu"}),
        (with_tokens(["pt", "pt_BR", "zh", "zh_TW"]), {"pt-BR": "pt_BR", "pt-PT": "pt", "zh-Hant": "zh_TW"}),
    ],
)
def test_a_region_means_its_usual_script_and_a_script_that_the_model_lacks_is_refused(languages, codes):
    def found(spelling):
        with contextlib.suppress(OptionError):
            return languages.find(spelling, "target").code

    assert {spelling: found(spelling) for spelling in codes} == codes
    graph = GraphLanguages(languages, "", SpecialTokens())
    places, errors = graph._find(tf.constant(list(codes)), "target")
    known = [None, *(language.code for language in languages.of("target"))]
    assert [known[place] for place in places] == list(codes.values())
    assert [bool(error) for error in errors.numpy()] == [code is None for code in codes.values()]


@pytest.mark.parametrize(
    ("labels", "cause"),
    [({"source_language": "en"}, "Give target_language"), ({"target_language": "x y"}, "code")],
)
def test_a_senseless_label_is_refused(labels, cause):
    with pytest.raises(InputError, match=cause):
        decoding.resolve(decoding.Decoding(**labels))


@pytest.mark.parametrize(("code", "name", "namesake"), [("ga", "Irish", "gaa"), ("kom", "Komi", "bkm")])
def test_a_code_is_not_taken_for_the_name_of_another_language(code, name, namesake):
    labels = decoding.resolve(decoding.Decoding(target_language=code)).languages
    assert [language.name for language in labels.of("target")] == [name]
    with pytest.raises(OptionError, match="unknown target_language"):
        with_tokens([namesake]).find(code, "target")


@pytest.mark.parametrize("languages", [NLLB, MBART_50, M2M, T5, TAGGED])
def test_every_listed_code_names_its_own_language_and_survives_saving(languages):
    assert from_json(Languages, json.loads(json.dumps(dataclasses.asdict(languages)))) == languages
    listing = {entry["code"]: entry for entry in languages.listing()}
    for code in {code for entry in listing.values() for code in entry["targets"]}:
        assert languages.find(code, "target").code == listing[code]["model_code"]
    assert len(listing) == len(languages.known) and listing["de"]["name"] == "German"


def test_the_listing_has_only_the_pairs_that_there_are():
    assert {x["code"]: x["targets"] for x in T5.listing()} == {"en": ["de", "fr"], "de": [], "fr": ["de"]}


def in_python(languages, prefix, source, target, text):
    try:
        return languages.direction(source, target, prefix, text).prefix + text
    except OptionError as error:
        return f"! {error}"


def in_graph(languages, prefix, source, target, text):
    columns = (tf.constant([value]) for value in (source, target, text))
    found = GraphLanguages(languages, prefix, SpecialTokens()).directions(*columns)
    error = faults.for_their_rows(found.errors).numpy()[0].decode()
    return f"! {error}" if error else found.texts.numpy()[0].decode()


@pytest.mark.parametrize("resolve", [in_python, in_graph])
@pytest.mark.parametrize(
    ("languages", "prefix", "source", "target", "text", "right"),
    [
        (T5, "sum: ", "", "", "a", "sum: a"),
        (T5, "sum: ", "", "fr", "a", "to French: a"),
        (T5, "", "French", "de", "a", "from French: a"),
        (TAGGED, "", "whatever", "de", "a", ">>deu<< a"),
        (TAGGED, "", "", "", ">>fra<< a", ">>fra<< a"),
        (TAGGED, "", "", "fr", ">>fra<< a", ">>fra<< a"),
        (TAGGED, ">>deu<< ", "", "", "a", ">>deu<< a"),
        (TAGGED, ">>deu<< formal: ", "", "fr", "a", ">>fra<< formal: a"),
        (TAGGED, "", "", "none", "a", "a"),
        (BILINGUAL, "my: ", "en", "deu", "a", "my: a"),
        (NLLB, "my: ", "en", "de", "a", "my: a"),
    ],
)
def test_what_goes_before_a_text(resolve, languages, prefix, source, target, text, right):
    assert resolve(languages, prefix, source, target, text) == right


@pytest.mark.parametrize("resolve", [in_python, in_graph])
@pytest.mark.parametrize(
    ("languages", "source", "target", "text", "parts"),
    [
        (Languages(), "", "de", "a", ["names no languages"]),
        (NLLB, "", "de", "a", ["source_language is missing"]),
        (NLLB, "en", "zh", "a", ["'zh' fits several", "zho_Hans", "zho_Hant"]),
        (
            NLLB,
            "en",
            "deu_Latin",
            "a",
            ["unknown target_language 'deu_Latin'", "nearest are deu_Latn (German)"],
        ),
        (NLLB, "é" * 999, "de", "a", ["unknown source_language", "and 190 more"]),
        (T5, "", "de", "a", ["source_language is missing", "reads en (English), fr (French)"]),
        (T5, "fr", "fr", "a", ["does not translate fr to fr", "en to de"]),
        (BILINGUAL, "de", "en", "a", ["unknown source_language 'de'", "reads en (English)"]),
        (TAGGED, "", "", "a", ["target_language is missing", "deu (German)"]),
        (TAGGED, "", "", ">>xyz<< a", ["unknown target_language 'xyz'"]),
        (TAGGED, "", "", ">>de<< a", ["spells >>deu<<"]),
        (TAGGED, "", "de", ">>fra<< a", ["drop one of the two"]),
    ],
)
def test_what_is_refused(resolve, languages, source, target, text, parts):
    found = resolve(languages, "", source, target, text)
    assert found.startswith("!") and [part for part in parts if part not in found] == []


def multilingual_marian(directory):
    families.tiny_marian(directory, tags=(">>deu<<", ">>fra<<"))
    edit(directory / "tokenizer_config.json", source_lang="en", target_lang="mul")
    return ">>fra<< "


def t5_with_tasks(directory):
    huggingface.tiny_t5(directory)
    tasks = {
        f"translation_en_to_{code}": {"prefix": f"translate English to {name}: "}
        for code, name in (("de", "German"), ("fr", "French"))
    }
    edit(directory / "config.json", task_specific_params=tasks | {"summarization": {"prefix": "summarize: "}})
    return "translate English to French: "


@pytest.mark.parametrize("target", ["onnx", pytest.param("saved_model", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("build", [multilingual_marian, t5_with_tasks])
def test_the_options_write_a_checkpoints_own_prefix(build, target, tmp_path, in_process):
    prefix, texts = build(directory := tmp_path / "model"), huggingface.PROMPTS[:3]
    with pytest.raises(InputError, match="unknown target_language 'ro'"):
        t5_export.export(directory, tmp_path / "out", target=target, target_language="ro")
    result = t5_export.export(directory, tmp_path / "out", target=target, max_decode_length=8)
    export, original = t5_export.load(result.path, threads=1), Original(directory)
    prefixed, options = [prefix + text for text in texts], {"source_language": "en", "target_language": "fr"}
    assert export.predict(texts, **options) == original.texts(prefixed, max_new_tokens=8)
    reply = run(export, "score", {"inputs": texts[:1], "targets": ["a"]}, options)
    assert reply["input_ids"].tolist() == [original.tokenizer(prefixed[0]).input_ids]
