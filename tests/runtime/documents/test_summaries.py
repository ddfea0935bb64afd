"""`summarize`, on real exports for what fits, and on a model that shows what it read for what does not."""

import json
import random
import shutil
from concurrent.futures import Future

import pytest

import t5_export
from t5_export.models import language_names
from t5_export.runtime.api.calls import Kind, Output, Result
from t5_export.runtime.api.languages import Pair
from t5_export.runtime.api.options import Policy
from t5_export.runtime.api.signatures import standard_signatures
from t5_export.runtime.model import LoadedModel
from tests.fixtures.exports import TARGETS
from tests.fixtures.workers import no_workers

LIMIT = 100


class FirstWords(LoadedModel):
    """Reads a word as a token, and answers with the first words after the prefix."""

    signatures, kinds = standard_signatures(True, 1, 0), frozenset(Kind)

    def __init__(self, words=5, **policy):
        self.policy = Policy(**{"max_input_length": LIMIT, "summary_prefix": "summarize: "} | policy)
        self.rounds, self._words = [], words

    def submit(self, call):
        read = [(self.policy.prefix + row.text).split() for row in call.rows]
        results = [Result(input_tokens=min(len(x) + 1, LIMIT), truncated=len(x) >= LIMIT) for x in read]
        if call.kind is Kind.GENERATE:
            assert not any(result.truncated for result in results)
            self.rounds.append(call.rows)
            for result, words in zip(results, read, strict=True):
                result.outputs = [Output(" ".join(words[1 : 1 + self._words]).rstrip(".") + ".")]
                result.finished, result.unknown_tokens = "endless" not in words, words.count("☃")
        future = Future()
        future.set_result(results)
        return future

    def close(self):
        pass

    def parts(self, round=0):
        return [row.text.removeprefix("summarize: ") for row in self.rounds[round]]


def report(sentences, seed=0):
    numbers = random.Random(seed)
    return " ".join(f"Item{n} {'goes on ' * numbers.randint(1, 6)}here." for n in range(sentences))


@pytest.mark.parametrize("sentences", [12, 13, 40, 700])
def test_every_sentence_is_read_once_in_even_parts(sentences):
    model, text = FirstWords(), report(sentences, seed=sentences)
    [summary] = model.summarize([text])
    parts = model.parts()
    sizes = [len(part.split()) for part in parts]
    assert " ".join(parts) == text and all(part.endswith("here.") for part in parts)
    assert 1 < len(parts) <= sum(sizes) / (LIMIT - 17) + 1
    assert min(sizes) >= max(sizes) - 28  # Two of the longest sentences.
    assert len(model.rounds[-1]) == 1 and summary.startswith("Item0 goes")
    assert len(model.rounds) == (3 if sentences == 700 else 2)


def test_texts_share_their_rounds_and_keep_their_places():
    model, texts = FirstWords(), [report(30), "Short one.", "", "Another " + report(500)]
    together = model.summarize(texts)
    assert len(model.rounds) == 3
    assert together == [FirstWords().summarize([text])[0] for text in texts]


@pytest.mark.parametrize("text", ["word " * 1000, "Start. " + "and, " * 300 + "end. Last one."])
def test_a_sentence_that_is_too_long_is_read_too(text):
    model = FirstWords()
    model.summarize([text])
    assert " ".join(model.parts()).split() == text.split()


def test_a_model_that_does_not_shorten_is_stopped():
    with pytest.raises(ValueError, match="hardly shorter"):
        FirstWords(words=LIMIT).summarize([report(40)])


@pytest.mark.parametrize("word, loss", [("endless", "length limit"), ("☃", "vocabulary lacks")])
def test_what_a_part_lost_is_told(word, loss):
    with pytest.warns(t5_export.LossWarning, match=rf"1 of 2 .*{loss}.*index 1"):
        FirstWords().summarize(["Fine.", f"{report(30)} It is {word} here."])


def test_the_shape_of_the_answer_is_asked_only_of_the_last_summary():
    model = FirstWords()
    model.summarize([report(30)], target_prefix="In short", regex=".*", beam_size=2)
    asked = [
        {(x.options.target_prefix, x.options.regex, x.options.beam_size) for x in rows}
        for rows in model.rounds
    ]
    assert asked == [{("", "", 2)}, {("In short", ".*", 2)}]


GERMAN = language_names.of_pairs([Pair("en", "de", "translate English to German: ")], False)


@pytest.mark.parametrize(
    "policy, given, prompt",
    [
        ({}, None, "summarize: Text."),
        ({}, "tl;dr:", "tl;dr: Text."),
        ({}, "", "Text."),
        ({"summary_prefix": None}, None, "Text."),
        ({"prefix": "summarize: "}, None, "Text."),
        ({"prefix": "summarize: "}, "summarize:", "Text."),
        ({"summary_prefix": None, "languages": GERMAN}, "summarize:", "summarize: Text."),
    ],
)
def test_the_prefix_is_the_callers_or_else_the_checkpoints_and_never_doubled(policy, given, prompt):
    model = FirstWords(**policy)
    model.summarize(["Text."], prefix=given)
    assert model.rounds[0][0].text == prompt


@pytest.mark.parametrize(
    "policy, chosen, cause",
    [
        ({"summary_prefix": None, "languages": GERMAN}, {}, "told its task by a prefix"),
        ({"prefix": "translate English to German: ", "languages": GERMAN}, {}, "use translate"),
        ({"prefix": "headline: "}, {"prefix": "summarize: "}, "cannot replace"),
        ({"choices": ("yes", "no")}, {}, "choices"),
        ({}, {"truncate": True}, "never cuts"),
        ({}, {"prefix": "word " * LIMIT}, "no room"),
    ],
)
def test_what_would_give_no_summary_is_refused(policy, chosen, cause):
    with pytest.raises(ValueError, match=cause):
        FirstWords(**policy).summarize(["Text."], **chosen)


@pytest.mark.filterwarnings("ignore::t5_export.LossWarning")
def test_a_text_that_fits_gets_the_answer_of_transformers(loaded, reference):
    texts = ["The house is small. It is old.", "Good morning."]
    assert loaded.summarize(texts, prefix="the:") == reference.generate([f"the: {x}" for x in texts])[0]


@pytest.mark.filterwarnings("ignore::t5_export.LossWarning")
@pytest.mark.parametrize("target", [TARGETS[1], pytest.param(TARGETS[0], marks=pytest.mark.thorough)])
def test_an_export_takes_its_checkpoints_prefix_and_recommends_summarize(
    checkpoint, reference, tmp_path, target
):
    config = shutil.copytree(checkpoint, tmp_path / "model") / "config.json"
    tasks = {"task_specific_params": {"summarization": {"prefix": "the: "}}}
    config.write_text(json.dumps(json.loads(config.read_text()) | tasks))
    settings = {"max_input_length": 120, "truncate": False, "max_decode_length": 4}
    with no_workers():
        model = t5_export.load(
            t5_export.export(config.parent, tmp_path / "out", target=target, **settings).path
        )
    sentence = "The house is small."
    count = next(
        n for n in range(2, 200, 2) if reference.encode([f"{sentence} " * n]).input_ids.numel() > 120
    )
    half = " ".join([sentence] * (count // 2))
    [part] = reference.generate([f"the: {half}"], 4)[0]
    assert model.summarize([f"{half} {half}"]) == reference.generate([f"the: {part} {part}"], 4)[0]
    if target == "onnx":  # A SavedModel's message is fixed, and so goes by the export's own prefix.
        with pytest.raises(ValueError, match="summarize reads a text of any length"):
            model.predict([f"the: {half} {half}"])
        with pytest.raises(ValueError, match="if the model allows one\n"):
            model.predict([f"{half} {half}"])
