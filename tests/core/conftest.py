import contextlib
from unittest import mock

import pytest

import t5_export
from t5_export import isolation
from tests.builders import huggingface

TARGETS = ("saved_model", "onnx")
LENGTH = 16


@contextlib.contextmanager
def no_workers():
    """The `in_process` fixture, for fixtures that outlive a test."""
    with mock.patch.object(isolation, "run", lambda function, *arguments: function(*arguments)):
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return huggingface.tiny_t5(tmp_path_factory.mktemp("tiny model"))


@pytest.fixture(scope="session")
def exports(checkpoint, tmp_path_factory):
    """The tiny checkpoint's export for each target. Copy one before changing it."""
    with no_workers():
        return {
            target: t5_export.export(
                checkpoint, tmp_path_factory.mktemp(target), target=target, max_decode_length=LENGTH
            )
            for target in TARGETS
        }


@pytest.fixture(scope="session")
def runtimes(exports):
    return {target: t5_export.load(result.path, threads=1) for target, result in exports.items()}


@pytest.fixture(scope="session", params=TARGETS)
def loaded(request, runtimes):
    return runtimes[request.param]


class Reference:
    """The real transformers, with the export's conventions for text."""

    def __init__(self, name):
        import transformers

        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).eval()

    def encode(self, texts):
        return self.tokenizer(list(texts), return_tensors="pt", padding=True)

    def generate(self, texts, max_new_tokens=LENGTH, **settings):
        found = self.model.generate(
            **self.encode(texts),
            max_new_tokens=max_new_tokens,
            return_dict_in_generate=True,
            output_scores=True,
            **settings,
        )
        kept = [[i for i in ids if i > 2] for ids in found.sequences.tolist()]
        return self.tokenizer.batch_decode(kept, clean_up_tokenization_spaces=False), found

    def log_probs(self, texts, targets):
        labels = self.encode(targets)
        logits = self.model(**self.encode(texts), labels=labels.input_ids).logits.detach()
        chosen = logits.log_softmax(-1).gather(-1, labels.input_ids[..., None])[..., 0]
        return (chosen * labels.attention_mask).numpy()


@pytest.fixture(scope="session")
def reference(checkpoint):
    return Reference(checkpoint)
