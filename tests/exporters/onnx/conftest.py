import functools

import pytest

import t5_export
from tests.builders import families, huggingface
from tests.fixtures.exports import LENGTH, Reference
from tests.fixtures.workers import no_workers

# Between them: both norms, before and after; both kinds of position; every activation; padded heads.
BUILDERS = families.FAMILIES | {
    "t5": huggingface.tiny_t5,
    "flan": functools.partial(huggingface.tiny_t5, d_kv=6, **huggingface.GATED_UNTIED),
}


class Portable(Reference):
    """A checkpoint in transformers, and its float32 export, which has passed verification."""

    def __init__(self, checkpoint, export_dir):
        super().__init__(checkpoint)
        self.checkpoint = checkpoint
        with no_workers():
            self.path = t5_export.export(checkpoint, export_dir, target="onnx", max_decode_length=LENGTH).path
        self.loaded = t5_export.load(self.path, threads=1)

    def texts(self, prompts, **settings):
        tokenizer = self.tokenizer
        silent = {
            tokenizer.pad_token_id,
            tokenizer.eos_token_id,
            tokenizer.unk_token_id,
            tokenizer.bos_token_id,
        }
        found = self.model.generate(**self.encode(prompts), **({"max_new_tokens": LENGTH} | settings))
        kept = [[token for token in ids if token not in silent] for ids in found.tolist()]
        return tokenizer.batch_decode(kept, clean_up_tokenization_spaces=False)

    def scores(self, prompts, targets):
        labels = self.tokenizer(text_target=list(targets), return_tensors="pt", padding=True)
        logits = self.model(**self.encode(prompts), labels=labels.input_ids).logits.detach()
        chosen = logits.log_softmax(-1).gather(-1, labels.input_ids[..., None])[..., 0]
        return (chosen * labels.attention_mask).sum(1).numpy()


@pytest.fixture(scope="session")
def portable_of(tmp_path_factory):
    @functools.cache
    def make(family):
        return Portable(
            BUILDERS[family](tmp_path_factory.mktemp(family)), tmp_path_factory.mktemp("portable")
        )

    return make


@pytest.fixture(params=BUILDERS)
def portable(request, portable_of):
    return portable_of(request.param)
