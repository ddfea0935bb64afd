"""Each setting of a tokenizer is applied, is harmless, or stops the export."""

import dataclasses
import json
import random
import shutil

import pytest
import transformers

from t5_export.errors import InputError
from t5_export.runtime.text.tokenizer import Tokenizer
from t5_export.sources.formats.folder import Folder
from t5_export.sources.huggingface.tokenizers import reader
from t5_export.sources.notes import Notes
from tests.builders import tokenizers
from tests.builders.tokenizers import edit
from tests.sources.huggingface.tokenizers.twins import InGraph, assert_follows_transformers, read, streamed


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tokenizers.plain(directory := tmp_path_factory.mktemp("tokenizer"))
    edit(directory / "tokenizer_config.json", add_prefix_space=None)
    return directory


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def notes_of(directory, ignored=()):
    read(directory, notes := Notes(ignored))
    return notes


@pytest.mark.parametrize(
    "kind",
    ["plain", "bart", "codet5", "pegasus", "marian", "byt5", "pile_t5", "bert", "nllb", "m2m", "bartpho"],
)
def test_what_transformers_saves_needs_no_note(kind, tmp_path):
    tokenizers.KINDS[kind](tmp_path)
    assert notes_of(tmp_path) == []


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("tokenizer_config.json", {"sp_model_kwargs": {"enable_sampling": True}}),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["a.B", None]}}),
        ("tokenizer.json", {"something_new": 1}),
    ],
)
def test_what_would_change_the_ids_stops_the_export_unless_it_is_overruled(copy, name, changes):
    (key,) = changes
    edit(copy / name, **changes)
    with pytest.raises(InputError, match=f"--ignore_setting={key}"):
        read(copy)
    assert notes_of(copy, [key]).overruled == (key,)


def test_the_other_settings_change_no_id_in_transformers_either(copy):
    harmless = {"do_lower_case": True, "model_max_length": 3, "padding_side": "left", "stride": 0}
    edit(copy / "tokenizer_config.json", **harmless, keep_accents=False, chat_template="<{{ messages }}>")
    (unknown,) = notes_of(copy)
    assert "sets keep_accents, which" in unknown
    assert_follows_transformers(copy, ["The house is schön"])


def test_a_line_break_that_the_fast_tokenizer_takes_for_any_space_is_reported(copy):
    tokenizer = transformers.AutoTokenizer.from_pretrained(copy)
    tokenizer.add_tokens(["\n"])
    tokenizer.save_pretrained(copy)
    description = json.loads((copy / "tokenizer.json").read_text())
    edit(copy / "tokenizer.json", normalizer=description["normalizer"]["normalizers"][0])  # As T5-Small's.
    assert "from a space" in notes_of(copy)[0]
    assert_follows_transformers(copy, ["a dog\nbarks"])


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("tokenizer.json", {"normalizer": {"type": "ByteLevel"}}, "with a ByteLevel step"),
        (
            "tokenizer.json",
            {"normalizer": {"type": "Replace", "pattern": {"Regex": "(?<=a)b"}}},
            "the pattern",
        ),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Split"}}, "splits words with a Split"),
        ("tokenizer.json", {"model": {"type": "WordLevel", "vocab": {}}}, "it is a WordLevel model"),
        ("tokenizer.json", {"decoder": {"type": "CTC"}}, "joins pieces with a CTC"),
        ("tokenizer.json", {"model": 3}, "are damaged"),
        ("tokenizer_config.json", {"truncation_side": "middle"}, "truncation_side is 'middle'"),
        ("tokenizer_config.json", {"tokenizer_class": "PhobertTokenizer"}, "it is a PhobertTokenizer"),
        ("tokenizer_config.json", {"tokenizer_class": "MarianTokenizer"}, "lacks source.spm"),
    ],
)
def test_what_cannot_be_followed_is_refused(copy, name, changes, message):
    edit(copy / name, **changes)
    with pytest.raises(InputError, match=message):
        read(copy)


def test_merges_with_windows_line_ends(tmp_path):
    tokenizers.codet5(tmp_path)
    before, path = read(tmp_path), tmp_path / "merges.txt"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read(tmp_path) == before


def test_two_neighbours_that_spell_a_piece_are_joined_only_by_a_merge(tmp_path):
    tokenizers.bart_with_a_prefix_space(tmp_path)
    model = json.loads((tmp_path / "tokenizer.json").read_text())["model"]
    # Shuffled, many merges come too late to be reached.
    edit(
        tmp_path / "tokenizer.json",
        model=model | {"merges": random.Random(0).sample(model["merges"], len(model["merges"]))},
    )
    assert_follows_transformers(tmp_path, tokenizers.LINES)


def test_a_mask_that_the_embedding_has_no_row_for_is_unknown(tmp_path):
    tokenizers.bart_with_a_prefix_space(tmp_path)
    whole = read(tmp_path)
    fitted = reader.without_spare_token(whole, whole.size - 1, notes := [])
    assert Tokenizer(fitted).encode("<mask>", 9)[0] == [0, whole.special.unknown, 2]
    assert (fitted.size, len(notes)) == (whole.size - 1, 1)
    assert reader.without_spare_token(whole, whole.size - 2, notes) is whole


def test_a_sentencepiece_file_alone_keeps_its_bytes(tmp_path):
    (path := tmp_path / "mine.model").write_bytes(tokenizers.trained(byte_fallback=True, vocab_size=400))
    vocabulary = reader.read(Folder(str(tmp_path)), {}, str(path))
    right = transformers.T5Tokenizer(str(path), legacy=True)("the 語").input_ids
    assert Tokenizer(vocabulary).encode("the 語", 99) == (right, False)


@pytest.mark.parametrize(
    ("kind", "lacks"), [("madlad", True), ("marian", True), ("bart", False), ("pile_t5", False)]
)
def test_characters_that_the_vocabulary_lacks_can_be_told(kind, lacks, tmp_path):
    tokenizers.KINDS[kind](tmp_path)
    tokenizer = Tokenizer(read(tmp_path))
    found = [tokenizer.has_unknown(tokenizer.encode(text, 99)[0]) for text in ("the dog", "the 語")]
    assert found == [False, lacks]
    assert tokenizer.unknown_characters("語 the 日語") == ("語日" if lacks else "")


@pytest.mark.parametrize("kind", ["byt5", "bart", "byte_fallback", "fast_byte_fallback"])
def test_spaces_are_cleaned_up_as_in_transformers_and_a_stream_never_takes_text_back(kind, tmp_path):
    tokenizers.KINDS[kind](tmp_path)
    plain = read(tmp_path)
    vocabulary = dataclasses.replace(plain, cleans_up_spaces=True)
    tokenizer, untidy, chance = Tokenizer(vocabulary), Tokenizer(plain), random.Random(0)
    parts = [" ", " ", " ", "'", "'", *"nvr.,?!stme", "n't", "'ve", "'re", "語"]
    rows = [untidy.encode("".join(chance.choices(parts, k=9)), 99)[0] for _ in range(500)]
    rows += [chance.choices(range(vocabulary.size), k=6) for _ in range(100)]
    right = [transformers.PreTrainedTokenizerBase.clean_up_tokenization(untidy.decode(ids)) for ids in rows]
    assert right != list(map(untidy.decode, rows))
    assert list(map(tokenizer.decode, rows)) == InGraph(vocabulary).decode(rows) == right
    for ids, text in zip(rows, right, strict=True):
        assert streamed(tokenizer, ids) == text
    assert streamed(tokenizer, sum(rows, [])) == tokenizer.decode(sum(rows, []))
    assert tokenizer.decode_so_far(untidy.encode("so , the dog runs", 99)[0]) == "so, the dog runs"
