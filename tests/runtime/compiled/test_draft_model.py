"""A draft model changes how many passes an answer takes, and nothing else."""

import concurrent.futures
import shutil

import pytest
import torch
import transformers

import t5_export
from t5_export.errors import InputError
from t5_export.runtime.backends.compiled import library
from tests.builders import huggingface
from tests.fixtures.exports import Reference
from tests.fixtures.sharing import built_once
from tests.fixtures.workers import no_workers

pytestmark = pytest.mark.filterwarnings("ignore::t5_export.LossWarning")

TEXTS = ["Good morning.", "The house is small, but old.", "Why not?", "Thank you very much. " * 12]
LENGTH = 40


def _build(root):
    """The large model is the small one with further layers that add nothing, so the two mostly agree."""
    small = huggingface.tiny_t5(root / "small", **huggingface.GATED_UNTIED)
    huggingface.tiny_t5(root / "stranger", seed=5, **huggingface.GATED_UNTIED)
    large = transformers.T5ForConditionalGeneration.from_pretrained(small, num_decoder_layers=12)
    known = transformers.T5Config.from_pretrained(small).num_decoder_layers
    with torch.no_grad():
        for name, weight in large.decoder.block[known:].named_parameters():
            weight.fill_(0 if name.endswith("o.weight") else 0.01)
    large.save_pretrained(shutil.copytree(small, root / "large"))
    with no_workers():
        for draft in ("small", "stranger"):
            settings = {"target": "onnx", "draft": root / draft, "max_decode_length": LENGTH}
            t5_export.export(root / "large", root / f"with {draft}", **settings)
    return root


@pytest.fixture(scope="module")
def root():
    return built_once("drafted", _build)


@pytest.fixture
def model(root):
    loaded = t5_export.load(root / "with small", threads=2)
    yield loaded
    loaded.close()


def test_a_lone_row_gives_the_text_of_transformers_in_fewer_passes(root, model):
    misled, length = t5_export.load(root / "with stranger"), {"min_new_tokens": 30}
    # transformers' cache has only as many layers as the encoder.
    expected, _ = Reference(root / "large").generate(TEXTS, LENGTH, use_cache=False, **length)
    for loaded in (model, misled):
        assert [loaded.predict([text], **length)[0] for text in TEXTS] == expected
    assert model._backend.tally()["passes"] < 0.8 * misled._backend.tally()["passes"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"no_repeat_ngram_size": 2, "min_decode_length": 30},
        {"target_prefix": "the house " * 3},
        {"regex": "[a-z ]+"},
    ],
)
def test_a_lone_row_is_the_same_to_the_bit_as_in_a_batch(model, options):
    together = model.generate(TEXTS * 3, **options)[: len(TEXTS)]
    assert [model.generate([text], **options)[0] for text in TEXTS] == together


def test_streams_and_callers_that_come_and_go_get_the_same_texts(model):
    expected = model.predict(TEXTS)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda text: "".join(model.stream(text)), TEXTS * 10)) == expected * 10


@pytest.mark.parametrize("options", [{"beam_size": 2}, {"temperature": 1, "seed": 1}])
def test_only_a_greedy_row_asks_it(model, options):
    model.predict(TEXTS[:1], **options)
    assert model._backend.tally()["passes"] and not model._backend.tally()["guesses"]


def test_a_draft_that_is_always_wrong_stands_aside(root, model):
    misled = t5_export.load(root / "with stranger", threads=1)
    for _ in range(3):
        before = misled._backend.tally()
        assert [misled.predict([text])[0] for text in TEXTS * 10] == model.predict(TEXTS) * 10
    tally = misled._backend.tally() - before
    assert 0 < tally["guesses"] < 0.15 * tally["passes"]


def test_another_back_end_answers_without_it(root, model):
    assert t5_export.load(root / "with small", backend="onnxruntime").predict(TEXTS) == model.predict(TEXTS)


@pytest.mark.parametrize(
    "source, draft, settings, cause",
    [
        ("large", "small", {"target": "saved_model"}, "SavedModel cannot"),
        ("small", "large", {"target": "onnx"}, "cost more than they save"),
        ("large", "small", {"target": "onnx", "choices": ["the", "house"]}, "no effect"),
    ],
)
def test_a_draft_that_could_never_help_is_refused(root, tmp_path, source, draft, settings, cause):
    with pytest.raises(InputError, match=cause):
        t5_export.export(root / source, tmp_path, draft=root / draft, **settings)


def test_a_draft_of_another_vocabulary_is_refused(root, tmp_path):
    other = tmp_path / "bytes"
    huggingface.tiny_model(vocab_size=384).save_pretrained(other)
    transformers.ByT5Tokenizer().save_pretrained(other)
    with pytest.raises(InputError, match="another vocabulary"):
        t5_export.export(root / "large", tmp_path / "out", draft=other, target="onnx")


def test_no_version_is_put_among_the_drafts_files(root, tmp_path):
    small = shutil.copytree(root / "small", tmp_path / "small")
    with pytest.raises(InputError, match="checkpoint's own files"):
        t5_export.export(root / "large", small, draft=small, target="onnx")


def test_ctrl_c_as_the_draft_is_taken_closes_it_only_once(root, monkeypatch):
    real, closed = library.load(), []

    class Interrupted:
        def __getattr__(self, name):
            return closed.append if name == "t5_close" else getattr(real, name)

        def t5_take_draft(self, *models):
            real.t5_take_draft(*models)
            raise KeyboardInterrupt

    monkeypatch.setattr(library, "load", Interrupted)
    with pytest.raises(KeyboardInterrupt):
        t5_export.load(root / "with small")
    [owner] = closed
    real.t5_close(owner)
