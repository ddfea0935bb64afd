"""Holds both tokenizers, in Python and in the graph, to what transformers loads from the same files."""

import random

import tensorflow as tf
import transformers

from t5_export.exporters.saved_model.native.tokenizer import Frames, GraphTokenizer
from t5_export.runtime.api.languages import NO_FRAME, Frame
from t5_export.runtime.text.tokenizer import Tokenizer
from t5_export.sources.formats.folder import Folder
from t5_export.sources.huggingface.tokenizers import reader
from t5_export.verification.oracles import transformers_text

FRAGMENTS = (
    *("The", "house", "is", "schön", "a", "1000000", "......", "www", "x_y", "don't", "e\u0301", "'ll", "'"),
    *("<extra_id_0>", "<extra_id_1>", "<extra_id_10>", "<extra_id_99>", "<extra_id_100>", "<extra_id_"),
    *(
        "</s>",
        "<s>",
        "<pad>",
        "<unk>",
        "<mask>",
        "<mask_1>",
        "<unk_7>",
        "<sep>",
        "<hl>",
        ">>deu<<",
        ">>",
        "<<",
    ),
    *("{", "}", "[X]", "new york", "new", "ﬁn", "ＡＢ", "｛", "\\1", "$", "É", "w", "\xad"),
    *("🙂", "👩\u200d👩\u200d👧", "日本語", "한국어", "Привет", "…", "½", "\u2581", "\x00", "\x01", "\ufeff"),
    *(" ", " ", " ", " ", "  ", "\t", "\n", "\r\n", "\u00a0", "\u3000", "\u200b", "\u2028", "\x85", "\x1c"),
)


def odd_texts(count=1500):
    chance = random.Random(0)
    mixed = ("".join(chance.choices(FRAGMENTS, k=chance.randint(2, 7))) for _ in range(count))
    return ["", *FRAGMENTS, *mixed]


def read(location, notes=None):
    folder = Folder(str(location))
    return reader.read(folder, folder.json("config.json"), notes=notes)


class InGraph:
    def __init__(self, vocabulary):
        self._pad = vocabulary.special.pad
        with tf.Graph().as_default():
            self._tokenizer = GraphTokenizer(vocabulary)
            self._texts = tf.compat.v1.placeholder(tf.string, [None])
            self._ids = tf.compat.v1.placeholder(tf.int32, [None, None])
            self._session = tf.compat.v1.Session()

    def op_types(self):
        return {op.type for op in self._session.graph.get_operations()}

    def encode(self, texts, max_length, is_target=False, frame=NO_FRAME):
        with self._session.graph.as_default():
            sides = (tf.constant([ids] * len(texts), tf.int32) for ids in frame)
            frames = Frames(*sides) if any(frame) else None
            encoded = self._tokenizer.encode(self._texts, max_length, is_target, frames)
        ids, lengths, cut, _ = self._session.run(encoded, {self._texts: texts})
        assert not any(row[length:].any() for row, length in zip(ids, lengths, strict=True))
        return [(row[:n].tolist(), flag) for row, n, flag in zip(ids, lengths, cut, strict=True)]

    def decode(self, rows):
        width = max(map(len, rows))
        with self._session.graph.as_default():
            decoded = self._tokenizer.decode(self._ids)
        padded = [row + [self._pad] * (width - len(row)) for row in rows]
        return [text.decode() for text in self._session.run(decoded, {self._ids: padded})]


def assert_same(questions, found, expected):
    wrong = [row for row in zip(questions, found, expected, strict=True) if row[1] != row[2]]
    assert not wrong, (
        f"{len(wrong)} of {len(questions)} differ: {sorted(wrong, key=lambda row: len(row[0]))[:4]}"
    )


def _language_frame(reference):
    if not hasattr(reference, "src_lang"):
        return NO_FRAME
    return Frame(tuple(reference.prefix_tokens), tuple(reference.suffix_tokens[1:]))


def streamed(tokenizer, ids):
    stream = tokenizer.stream()
    return "".join(map(stream.add, ids)) + stream.finish()


def assert_follows_transformers(location, texts, use_fast=True):
    vocabulary = read(location)
    reference = transformers.AutoTokenizer.from_pretrained(location, use_fast=use_fast)
    assert (vocabulary.size, vocabulary.follows_slow_tokenizer) == (len(reference), not reference.is_fast)
    assert vocabulary.cleans_up_spaces == reference.clean_up_tokenization_spaces
    python, graph, frame = Tokenizer(vocabulary), InGraph(vocabulary), _language_frame(reference)
    expected = reference(texts, truncation=False)["input_ids"]
    asked = [(texts, 4096, False, expected)]
    asked.append(
        (texts[-200:], 6, False, reference(texts[-200:], truncation=True, max_length=6)["input_ids"])
    )
    if vocabulary.target:
        asked.append((texts, 4096, True, reference(text_target=texts)["input_ids"]))
    for some, length, is_target, right in asked:
        right = [ids or [vocabulary.special.end] for ids in right]  # No network can read nothing.
        assert_same(some, [python.encode(text, length, is_target, frame)[0] for text in some], right)
        assert_same(some, [ids for ids, _ in graph.encode(some, length, is_target, frame)], right)
    chance = random.Random(0)
    rows = expected[-500:] + [chance.choices(range(vocabulary.size + 30), k=6) for _ in range(300)]
    expected_texts = list(map(transformers_text.decoder(reference, vocabulary.cleans_up_spaces), rows))
    assert_same(rows, [python.decode(ids) for ids in rows], expected_texts)
    assert_same(rows, graph.decode(rows), expected_texts)
    long_rows = [sum(rows[start : start + 10], []) for start in range(0, len(rows), 10)]
    assert_same(long_rows, [streamed(python, ids) for ids in long_rows], list(map(python.decode, long_rows)))
