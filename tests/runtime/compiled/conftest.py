import numpy as np
import pytest

import t5_export
from t5_export.runtime.api.calls import Placement
from t5_export.runtime.backends import open_backend
from t5_export.runtime.backends.seam import NO_MASK, Edits, Ragged, Rows
from t5_export.runtime.description import Description
from tests.builders import huggingface
from tests.fixtures.sharing import built_once
from tests.fixtures.workers import no_workers

# Just large enough for estimates of the output projection, and for rounded caches.
VOCABULARY = 8201
WIDE = {"vocab_size": VOCABULARY, "d_model": 136, "d_kv": 32, "d_ff": 200, "tie_word_embeddings": False}


def make_hard_to_estimate(model):
    """Tokens share a direction, and their large weights, which 4 bits clip, meet loud channels."""
    random, width, loud = np.random.default_rng(0), WIDE["d_model"], 32
    weights = random.normal(size=(VOCABULARY, width))
    weights[1::2, :loud] *= 2
    for token in weights[::2]:
        token *= 0.1
        token[random.choice(loud, 6, replace=False)] = 5.2
    head = model.lm_head.weight.data
    head[:] = head.new_tensor((weights + random.normal(size=width)) * 4 / width**0.5)
    model.decoder.final_layer_norm.weight.data[loud:] *= 0.1


def wide_t5(directory):
    import transformers
    from sentencepiece import sentencepiece_model_pb2

    pieces = sentencepiece_model_pb2.ModelProto.FromString(huggingface.sentencepiece_model())
    for number in range(VOCABULARY - 110 - len(pieces.pieces)):
        pieces.pieces.add(piece=f"▁word{number}", score=-20)
    model = huggingface.tiny_model(**WIDE)
    make_hard_to_estimate(model)
    model.save_pretrained(directory)
    (directory / "spiece.model").write_bytes(pieces.SerializeToString())
    transformers.T5TokenizerFast.from_pretrained(directory, legacy=True).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def wide_exports():
    def export_each(root):
        checkpoint = wide_t5(root / "checkpoint")
        settings = {"target": "onnx", "max_decode_length": 8}
        with no_workers():
            return {
                precision: t5_export.export(checkpoint, root / precision, quantize=precision, **settings).path
                for precision in ("none", "int8")
            }

    return built_once("wide exports", export_each)


def opened(path, threads=2, backend="compiled"):
    return open_backend(Description.load(path), Placement(threads, backend=backend))


def ints(values):
    return np.array(values, np.int32)


def rows_of(handles, lengths=0, tokens=0, candidates=0, scored=0, slot=0, **others):
    columns = (
        ints(np.broadcast_to(x, len(handles))) for x in (slot, slot, lengths, tokens, candidates, scored)
    )
    return Rows(ints(handles), *columns, others.pop("stops", ints([])), **others)


def biasing(rows, ids, bias):
    """The same edit for each of that many rows."""
    biased = Ragged(ints(np.arange(rows + 1) * len(ids)), ints(np.tile(ids, rows)))
    nothing = Ragged(ints([0] * (rows + 1)), ints([]))
    biases = np.full(len(biased.ids), bias, np.float32)
    return Edits(
        biased,
        biases,
        nothing,
        np.ones(rows, np.float32),
        ints([NO_MASK] * rows),
        np.zeros((0, 0), np.uint32),
    )
