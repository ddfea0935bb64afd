import random

import huggingface_hub
import pytest
import tensorflow as tf
import transformers

from t5_export.runtime.api.errors import OptionError
from t5_export.runtime.api.limits import MAX_LENGTH
from t5_export.runtime.text.tokenizer import Tokenizer, Vocabulary
from tests.builders import tokenizers
from tests.builders.huggingface import sentencepiece_model
from tests.sources.huggingface.tokenizers.twins import (
    InGraph,
    assert_follows_transformers,
    odd_texts,
    read,
    streamed,
)


def sentences(ntrex):
    return [line for lines in ntrex.values() for line in lines]


@pytest.mark.parametrize("kind", tokenizers.KINDS)
def test_odd_text_gets_transformers_ids(kind, tmp_path):
    tokenizers.KINDS[kind](tmp_path)
    assert_follows_transformers(tmp_path, odd_texts(), use_fast=kind in tokenizers.FAST)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", tokenizers.KINDS)
def test_ntrex_gets_transformers_ids(kind, tmp_path, ntrex):
    tokenizers.KINDS[kind](tmp_path)
    assert_follows_transformers(tmp_path, sentences(ntrex), use_fast=kind in tokenizers.FAST)


@pytest.mark.real_weights
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small", "facebook/bart-large-cnn"])
class TestRealVocabularies:
    @pytest.mark.in_ci
    def test_ntrex(self, name, ntrex):
        assert_follows_transformers(name, sentences(ntrex))

    def test_odd_text_with_added_tokens(self, name, tmp_path):
        tokenizers.with_added_tokens(transformers.AutoTokenizer.from_pretrained(name)).save_pretrained(
            tmp_path
        )
        # These can be split in ways that tie. In longer runs, and in hyphens, transformers' rounding decides.
        repeats = [
            start + mark * count for start in ("", "12", "a") for mark in "0.!w" for count in range(12)
        ]
        assert_follows_transformers(tmp_path, repeats + odd_texts())


@pytest.mark.real_weights
@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "google-bert/bert-base-multilingual-cased"]
)
def test_a_published_word_piece_vocabulary(name, ntrex, tmp_path):
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(tmp_path)
    assert_follows_transformers(tmp_path, sentences(ntrex) + odd_texts())


@pytest.mark.real_weights
@pytest.mark.thorough
def test_mbarts_published_pieces(ntrex, tmp_path):
    """It shares them with XLM-RoBERTa."""
    pieces = huggingface_hub.hf_hub_download("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model")
    transformers.MBart50Tokenizer(pieces).save_pretrained(tmp_path)
    assert dict(read(tmp_path).added_tokens).items() >= {("en_XX", 250004), ("<mask>", 250053)}
    assert_follows_transformers(tmp_path, sentences(ntrex))


@pytest.fixture(
    scope="module",
    params=[
        *("mesh", "mesh bytes", "not_legacy", "byt5", "marian", "bart_with_a_prefix_space"),
        *("bpe_with_byte_fallback_not_legacy", "fast_byte_fallback"),
    ],
)
def vocabulary(request, tmp_path_factory):
    if request.param == "mesh bytes":
        return Vocabulary("mesh", None, 259)
    if request.param == "mesh":
        return Vocabulary("mesh", sentencepiece_model(), 150)
    tokenizers.KINDS[request.param](directory := tmp_path_factory.mktemp("tokenizer"))
    return read(directory)


def test_the_twins_agree_on_hostile_text_and_any_id(vocabulary):
    chance, end = random.Random(0), vocabulary.special.end
    texts = [chance.randbytes(chance.randint(0, 9)) for _ in range(300)]
    texts += [
        text.encode() for text in (*odd_texts(100), "\ufdd0\ufdd1</s>\ufdd2", "日" * 400_000, "a " * 600_000)
    ]
    python, graph = Tokenizer(vocabulary), InGraph(vocabulary)
    for length in (1, 12):
        encoded = graph.encode(texts, length)
        assert encoded == [python.encode(text, length) for text in texts]
        assert all(ids[-1] == end and len(ids) <= length for ids, _ in encoded)
    assert (len(encoded[-1][0]), encoded[-1][1], encoded[-2][1]) == (12, True, True)
    assert graph.encode([], 12) == []
    assert graph.encode([""], 12) == [([*vocabulary.opening, end], False)]
    rows = [chance.choices(range(-1, vocabulary.size + 30), k=5) for _ in range(900)] + [[0, 1, 5], []]
    assert graph.decode(rows) == [python.decode(ids) for ids in rows]
    assert streamed(python, sum(rows, [])) == python.decode(sum(rows, []))


def test_a_long_run_of_unknown_characters_or_spaces_gives_what_a_short_one_does(vocabulary):
    python = Tokenizer(vocabulary)
    texts = [f"a{run * count}b {run}" for run in ("語🙂", " ") for count in (2, 9000)]
    ids = [python.encode_whole(text) for text in texts]
    assert [found for found, _ in InGraph(vocabulary).encode(texts, MAX_LENGTH)] == ids
    if python.has_unknown(ids[0]):
        assert ids[0] == ids[1]


def test_a_text_that_does_not_fit_is_refused_with_its_size(vocabulary):
    tokenizer = Tokenizer(vocabulary)
    length = len(ids := tokenizer.encode_whole("the dog runs"))
    assert tokenizer.encode_whole("the dog runs", length) == ids
    with pytest.raises(OptionError, match=f"has {length} tokens"):
        tokenizer.encode_whole("the dog runs", length - 1)
    with pytest.raises(OptionError, match="has 99999 bytes"):
        tokenizer.encode_whole(" " * 99_999, 8)


def test_the_graph_needs_no_more_of_tf_text_than_its_sentencepiece_ops(vocabulary):
    graph = InGraph(vocabulary)
    graph.encode(["a"], 4)
    graph.decode([[5]])
    ours = {kind for kind in graph.op_types() if not hasattr(tf.raw_ops, kind)}
    assert ours <= {"SentencepieceOp", "SentencepieceTokenizeOp", "SentencepieceDetokenizeOp"}


def test_a_vocabulary_survives_saving(vocabulary, tmp_path):
    vocabulary.save(tmp_path)
    assert Vocabulary.load(tmp_path) == vocabulary
