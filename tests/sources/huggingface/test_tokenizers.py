"""Both tokenizers, in Python and in the graph, against what transformers loads from the same files."""

import json
import random
import shutil

import pytest
import tensorflow as tf
import transformers

from t5_export.errors import InputError
from t5_export.exporters.saved_model.native.tokenizer import GraphTokenizer
from t5_export.runtime.tokenizer import Tokenizer, Vocabulary
from t5_export.sources.formats.folder import Folder
from t5_export.sources.huggingface.tokenizers import reader as hf_vocabulary
from tests.builders.huggingface import sentencepiece_model, tiny_tokenizer

FRAGMENTS = (
    *("The", "house", "is", "schön", "a", "1000000", "......", "www", "x_y", "don't", "e\u0301"),
    *("<extra_id_0>", "<extra_id_1>", "<extra_id_10>", "<extra_id_99>", "<extra_id_100>", "<extra_id_"),
    *(
        "</s>",
        "<pad>",
        "<unk>",
        "<sep>",
        "<hl>",
        "{",
        "}",
        "[X]",
        "new york",
        "new",
        "ﬁn",
        "ＡＢ",
        "\\1",
        "$",
    ),
    *("🙂", "👩\u200d👩\u200d👧", "日本語", "한국어", "Привет", "…", "½", "\u2581", "\x00", "\x01", "\ufeff"),
    *(" ", " ", " ", " ", "  ", "\t", "\n", "\r\n", "\u00a0", "\u3000", "\u200b", "\u2028", "\x85", "\x1c"),
)


def odd_texts(count=1500):
    chance = random.Random(0)
    return [
        "",
        *FRAGMENTS,
        *("".join(chance.choices(FRAGMENTS, k=chance.randint(2, 7))) for _ in range(count)),
    ]


class InGraph:
    def __init__(self, vocabulary, max_length):
        with tf.Graph().as_default():
            tokenizer = GraphTokenizer(vocabulary)
            self._texts = tf.compat.v1.placeholder(tf.string, [None])
            self._ids = tf.compat.v1.placeholder(tf.int32, [None, None])
            self._encoded, self._decoded = (
                tokenizer.encode(self._texts, max_length),
                tokenizer.decode(self._ids),
            )
            self._session = tf.compat.v1.Session()

    def encode(self, texts):
        ids, lengths, cut = self._session.run(self._encoded, {self._texts: texts})
        assert not any(row[length:].any() for row, length in zip(ids, lengths, strict=True))
        return [(row[:n].tolist(), flag) for row, n, flag in zip(ids, lengths, cut, strict=True)]

    def decode(self, rows):
        padded = [row + [0] * (max(map(len, rows)) - len(row)) for row in rows]
        return [text.decode() for text in self._session.run(self._decoded, {self._ids: padded})]


def text_of(reference, kept):
    if reference.is_fast:
        return reference.decode(kept, clean_up_tokenization_spaces=False)
    return reference.convert_tokens_to_string(reference.convert_ids_to_tokens(kept))


def assert_follows_transformers(location, texts):
    vocabulary = hf_vocabulary.read(Folder(str(location)), {})
    reference = transformers.AutoTokenizer.from_pretrained(location)
    python, graph = Tokenizer(vocabulary), InGraph(vocabulary, 4096)
    assert vocabulary.size == len(reference)
    expected = reference(texts)["input_ids"]
    for found in ([python.encode(text, 4096) for text in texts], graph.encode(texts)):
        wrong = [
            (text, ids, want)
            for text, (ids, _), want in zip(texts, found, expected, strict=True)
            if ids != want
        ]
        assert not wrong[:4], f"{len(wrong)} of {len(texts)} differ"
    chance = random.Random(0)
    rows = expected[-500:] + [chance.choices(range(vocabulary.size + 30), k=6) for _ in range(300)]
    expected_texts = [text_of(reference, [i for i in ids if 2 < i < vocabulary.size]) for ids in rows]
    assert [python.decode(ids) for ids in rows] == expected_texts
    assert graph.decode(rows) == expected_texts


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def with_added_tokens(tokenizer):
    token = transformers.AddedToken
    tokenizer.add_tokens(["{", "}", "new york", "new", "ﬁn", "\\1", token("$", normalized=False)])
    tokenizer.add_special_tokens({"sep_token": "<sep>", "mask_token": token("[X]", lstrip=True, rstrip=True)})
    return tokenizer


def plain(directory):
    tiny_tokenizer(directory).save_pretrained(directory)


def not_legacy(directory):
    with_added_tokens(tiny_tokenizer(directory, legacy=False)).save_pretrained(directory)


def no_prefix_space(directory):
    tiny_tokenizer(directory, add_prefix_space=False).save_pretrained(directory)


def added_tokens(directory):
    with_added_tokens(tiny_tokenizer(directory)).save_pretrained(directory)
    (directory / "spiece.model").unlink()


def single_words(directory):
    tokenizer = tiny_tokenizer(directory)
    tokenizer.add_tokens(
        [transformers.AddedToken(t, single_word=True, normalized=False) for t in ("new", "<hl>")]
    )
    tokenizer.save_pretrained(directory)


def saved_by_the_slow_tokenizer(directory):
    (directory / "spiece.model").write_bytes(sentencepiece_model())
    slow = transformers.T5Tokenizer(str(directory / "spiece.model"), legacy=False)
    with_added_tokens(slow).save_pretrained(directory)


def files_of_2021(directory):
    (directory / "spiece.model").write_bytes(sentencepiece_model())
    size = len(tiny_tokenizer(directory))
    (directory / "added_tokens.json").write_text(json.dumps({"<sep>": size, "<hl>": size + 1}))
    (directory / "special_tokens_map.json").write_text('{"eos_token": "</s>", "sep_token": "<sep>"}')
    (directory / "config.json").write_text('{"model_type": "t5"}')


def no_sentinels(directory):
    (directory / "spiece.model").write_bytes(sentencepiece_model())
    (directory / "tokenizer_config.json").write_text('{"tokenizer_class": "T5Tokenizer", "extra_ids": 0}')


def byt5(directory):
    with_added_tokens(transformers.ByT5Tokenizer()).save_pretrained(directory)


def byt5_of_2021(directory):
    ends = {"content": "</s>", "lstrip": False, "rstrip": False, "normalized": True, "__type": "AddedToken"}
    sentinels = [f"<extra_id_{number}>" for number in range(125)]
    settings = {"eos_token": ends, "extra_ids": 125, "additional_special_tokens": sentinels}
    (directory / "tokenizer_config.json").write_text(
        json.dumps(settings | {"tokenizer_class": "ByT5Tokenizer"})
    )


@pytest.mark.parametrize(
    "write",
    [
        plain,
        not_legacy,
        no_prefix_space,
        added_tokens,
        single_words,
        saved_by_the_slow_tokenizer,
        files_of_2021,
        no_sentinels,
        byt5,
        byt5_of_2021,
    ],
)
def test_odd_text_gets_transformers_ids(write, tmp_path):
    write(tmp_path)
    assert_follows_transformers(tmp_path, odd_texts())


@pytest.mark.real_weights
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
class TestRealVocabularies:
    def test_ntrex(self, name, ntrex):
        assert_follows_transformers(name, [line for lines in ntrex.values() for line in lines])

    def test_odd_text_with_added_tokens(self, name, tmp_path):
        with_added_tokens(transformers.AutoTokenizer.from_pretrained(name)).save_pretrained(tmp_path)
        # These can be split in ways that tie. In longer runs, and in hyphens, transformers' rounding decides.
        repeats = [
            start + mark * count for start in ("", "12", "a") for mark in "0.!w" for count in range(12)
        ]
        assert_follows_transformers(tmp_path, repeats + odd_texts())


@pytest.fixture(scope="module", params=["transformers", "byt5", "mesh", "mesh bytes"])
def vocabulary(request, tmp_path_factory):
    if request.param == "mesh bytes":
        return Vocabulary("mesh", None, 259)
    if request.param == "mesh":
        return Vocabulary("mesh", sentencepiece_model(), 150)
    directory = tmp_path_factory.mktemp("tokenizer")
    (byt5 if request.param == "byt5" else not_legacy)(directory)
    return hf_vocabulary.read(Folder(str(directory)), {})


def test_the_twins_agree_on_hostile_text_and_any_id(vocabulary):
    chance = random.Random(0)
    texts = [chance.randbytes(chance.randint(0, 9)) for _ in range(300)]
    texts += [
        text.encode() for text in (*odd_texts(100), "\ufdd0\ufdd1</s>\ufdd2", "日" * 400_000, "a " * 600_000)
    ]
    python, graph = Tokenizer(vocabulary), InGraph(vocabulary, 12)
    encoded = graph.encode(texts)
    assert encoded == [python.encode(text, 12) for text in texts]
    assert all(ids[-1] == 1 and len(ids) <= 12 for ids, _ in encoded)
    assert (len(encoded[-1][0]), encoded[-1][1], encoded[-2][1]) == (12, True, True)
    assert graph.encode([]) == []
    assert graph.encode([""]) == [([1], False)]
    rows = [chance.choices(range(-1, vocabulary.size + 30), k=5) for _ in range(300)] + [[0, 1, 5], []]
    assert graph.decode(rows) == [python.decode(ids) for ids in rows]


def test_a_vocabulary_survives_saving(vocabulary, tmp_path):
    vocabulary.save(tmp_path)
    assert Vocabulary.load(tmp_path) == vocabulary


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    plain(directory := tmp_path_factory.mktemp("tokenizer"))
    return directory


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "with a Lowercase step"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "ByteLevel"}}, "splits words with ByteLevel"),
        ("tokenizer.json", {"model": {"type": "BPE", "vocab": {}}}, "it is a BPE model"),
        ("tokenizer.json", {"post_processor": None}, "does not end each text"),
        ("tokenizer.json", {"model": 3}, "are damaged"),
        ("tokenizer_config.json", {"tokenizer_class": "RobertaTokenizer"}, "it is a RobertaTokenizer"),
        ("tokenizer_config.json", {"eos_token": "<end>"}, "its end token <end>"),
    ],
)
def test_what_cannot_be_followed_is_refused(saved, tmp_path, name, changes, message):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    edit(tmp_path / name, **changes)
    with pytest.raises(InputError, match=message):
        hf_vocabulary.read(Folder(str(tmp_path)), {})
