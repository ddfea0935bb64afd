"""Tiny seeded models of every family and switch, their exports, and what transformers makes of them.

With T5_EXPORT_CONFORMANCE_DIR set they are kept there, and a later run needs neither torch nor onnx.
"""

import dataclasses
import functools
import hashlib
import os
from pathlib import Path
from unittest import mock

import numpy as np

import t5_export
from t5_export.reference.transformer import NumpyTransformer, log_softmax
from t5_export.runtime.description import Description
from t5_export.runtime.description.architecture import Architecture
from tests.builders import families, huggingface, translators, windowed
from tests.fixtures.sharing import built_once

KEEP_VARIABLE = "T5_EXPORT_CONFORMANCE_DIR"
START = 2
INPUT_LENGTHS = (5, 37, 1, 16, 17, 70)  # Around a page, and past a block of 64 queries.
TARGET_LENGTHS = (35, 35, 1, 16, 17, 70)
GREEDY = 2  # The first targets are transformers' own greedy outputs. The others are random.
TIED_IDS = list(range(20, 30))  # In "gated", these have a logit of exactly 0.


def _t5(directory, family="T5", head="ForConditionalGeneration", **config):
    import torch

    huggingface.tiny_tokenizer(directory, add_prefix_space=None).save_pretrained(directory)
    model = huggingface.tiny_model(config.pop("vocab_size", 275), family, head, **config)
    if not model.config.tie_word_embeddings:
        with torch.no_grad():
            model.lm_head.weight[TIED_IDS] = 0
    model.save_pretrained(directory)


def _t5_with(**config):
    return functools.partial(_t5, **config)


_NEAR = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
_UNTIED = {"tie_word_embeddings": False}
_ODD = {"d_model": 36, "encoder_attention_heads": 3, "decoder_attention_heads": 3}
BUILDERS = {
    "t5": _t5_with(d_model=40, d_kv=12, num_heads=3, d_ff=72, num_layers=3, num_decoder_layers=2, **_NEAR),
    "gated": _t5_with(d_model=37, d_kv=3, d_ff=51, num_decoder_layers=1, **huggingface.GATED_UNTIED),
    "umt5": _t5_with(family="UMT5", feed_forward_proj="gated-silu", **_NEAR, **_UNTIED),
    # Heads of the usual size, and enough columns for threads and blocks to split.
    "wide": _t5_with(
        family="MT5",
        d_model=128,
        d_kv=64,
        num_heads=2,
        d_ff=320,
        vocab_size=5003,
        feed_forward_proj="gated-relu",
    ),
    "encoder": _t5_with(head="EncoderModel"),
    **families.FAMILIES,
    "two_tables": families.marian_with_two_tables,
    **{name: translators.TRANSLATORS[name] for name in ("m2m", "mbart50")},
    "bart": functools.partial(families.FAMILIES["bart"], max_position_embeddings=72, **_ODD),
}
# Their windows are shorter than the inputs and targets. The last two are wide enough for rounded caches.
_FAR = {"max_position_embeddings": 700}
_WINDOWED = windowed.WINDOWED | {
    "longt5_global": functools.partial(windowed.WINDOWED["longt5_global"], d_kv=32, num_heads=4),
    "wide_gemma": functools.partial(
        windowed.tiny_t5gemma,
        encoder={"head_dim": 32, "sliding_window": 19, "num_hidden_layers": 2, **_FAR},
        decoder={"head_dim": 68, "sliding_window": 18, **_FAR},
    ),
}
_BITS = {"float32": None, "int8": 8, "int4": 4}
EXACT = [f"{name}-float32" for name in BUILDERS if name != "encoder"]
QUANTIZED = [f"{name}-{form}" for name in ("t5", "gated", "wide", "bart") for form in ("int8", "int4")]
QUANTIZED += ["pegasus-int8"]
WINDOWED_EXACT = [f"{name}-float32" for name in _WINDOWED]
WINDOWED_QUANTIZED = ["wide_gemma-int8", "wide_gemma-int4", "t5gemma_2-int8", "longt5_global-int8"]


@dataclasses.dataclass(frozen=True)
class Answers:
    """For each input and its target."""

    states: list
    log_probs: list  # [target's length, vocabulary]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    directory: Path
    architecture: Architecture
    tensors: dict
    inputs: list
    targets: list
    answers: Answers  # transformers'

    def logits(self, ids, fed):
        """After each fed id, by the NumPy pass, for sequences that are known only once a test has run."""
        network = NumpyTransformer(self.architecture, self.tensors.__getitem__)
        return network.logits(network.decode([list(fed)], network.project_memory(network.encode([ids])))[0])


@functools.cache
def checkpoint(name):
    """`name` may be an export's."""
    name = name.partition("-")[0]
    return built_once(f"conformance {name}", functools.partial(_checkpoint, name), _kept_in())


def export(name):
    """Such as "t5-int8". It has no manifest, so a copy's weights may be changed."""
    return Description.load(_exported(name)[0])


def graphs_answers(name):
    """What the public graphs give in a plain session of ONNX Runtime."""
    return _exported(name)[1]


@functools.cache
def _exported(name):
    return built_once(f"conformance {name}", functools.partial(_export, name), _kept_in())


@functools.cache
def _kept_in():
    """A directory of its own for each state of the code that writes the exports."""
    if not (root := os.environ.get(KEEP_VARIABLE)):
        return None
    package = Path(t5_export.__file__).parent
    sources = [
        Path(__file__),
        *sorted([*package.glob("exporters/onnx/**/*.py"), *package.glob("quant*/*.py")]),
    ]
    directory = Path(root, hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]).resolve()
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def _read(directory):
    from t5_export import sources
    from t5_export.models import tensor_checks
    from t5_export.sources.request import SourceRequest

    with mock.patch.object(tensor_checks, "check_vocabulary_fits"):  # "wide" has ids that no text gives.
        return sources.read(SourceRequest(str(directory)))


def _checkpoint(name, directory):
    (BUILDERS | _WINDOWED)[name](directory)
    model = _read(directory)
    architecture, random = model.architecture, np.random.default_rng(0)
    source_size = architecture.source_vocab_size or architecture.vocab_size
    inputs = [random.integers(3, source_size, length).tolist() for length in INPUT_LENGTHS]
    targets = [random.integers(3, architecture.vocab_size, length).tolist() for length in TARGET_LENGTHS]
    inputs[1][0], targets[-1][0] = source_size - 1, architecture.vocab_size - 1
    inputs[1][3] = targets[-1][3] = architecture.positionless_id or 0
    tensors = {name: tensor.read() for name, tensor in model.tensors.items()}
    if name == "t5gemma_2":  # Only transformers 5 has it, whose stored answers hold the NumPy pass.
        ask = functools.partial(_ask_numpy, NumpyTransformer(architecture, tensors.__getitem__))
    else:
        ask = functools.partial(_ask_transformers, _network(directory, architecture))
    answers = Answers([], [])
    for number, (ids, target) in enumerate(zip(inputs, targets, strict=True)):
        states, after = ask(ids)
        answers.states.append(states)
        if architecture.decoder_layers:
            answers.log_probs.append(_decoded(after, target, number < GREEDY))
    return Checkpoint(directory, architecture, tensors, inputs, targets, answers)


def _network(directory, architecture):
    import transformers

    auto = transformers.AutoModelForSeq2SeqLM if architecture.decoder_layers else transformers.T5EncoderModel
    # The default attention leaves out T5Gemma's cap.
    return auto.from_pretrained(directory, attn_implementation="eager").eval().requires_grad_(False)


def _ask_transformers(network, ids):
    """The input's states, and a function from the ids fed so far to the next one's log-probabilities."""
    import torch

    mask, past = torch.ones(1, len(ids), dtype=torch.long), None
    encoded = network.get_encoder()(input_ids=torch.tensor([ids]), attention_mask=mask)

    def after(fed):
        nonlocal past
        if network.config.model_type == "t5gemma":  # Its cache lets the window cut the encoder's keys.
            own = {"use_cache": False, "decoder_attention_mask": torch.ones(1, len(fed), dtype=torch.long)}
        else:
            own, fed = {"use_cache": True, "past_key_values": past}, fed[-1:]
        found = network(
            encoder_outputs=encoded, attention_mask=mask, decoder_input_ids=torch.tensor([fed]), **own
        )
        past = found.past_key_values
        return found.logits[0, -1].log_softmax(-1).numpy()

    return encoded.last_hidden_state[0].numpy(), after


def _ask_numpy(network, ids):
    states, past = network.encode([ids]), {}
    memory = network.project_memory(states)
    return states[0], lambda fed: log_softmax(network.logits(network.decode_last([fed], memory, [past])))[0]


def _decoded(after, target, writes_the_target):
    """A token at a time, as `generate` does."""
    log_probs = []
    for place in range(len(target)):
        log_probs.append(after([START, *target[:place]]))
        if writes_the_target:
            target[place] = int(log_probs[-1].argmax())
    return np.array(log_probs)


def _export(name, directory):
    from t5_export.exporters.onnx.exporter import OnnxWriter
    from t5_export.quantization import Precision

    source, bits = checkpoint(name), _BITS[name.partition("-")[2]]
    OnnxWriter(_read(source.directory), Precision(bits)).write(str(directory))
    return directory, bits and ask_the_graphs(directory, source.inputs, source.targets)


def ask_the_graphs(directory, inputs, targets):
    """As docs/onnx.md tells a user of another language to."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")
    encoder, decoder = (
        onnxruntime.InferenceSession(directory / f"{name}.onnx", options) for name in ("encoder", "decoder")
    )
    answers = Answers([], [])
    for ids, target in zip(inputs, targets, strict=True):
        mask = {"attention_mask": np.ones((1, len(ids)), np.int64)}
        names = [output.name for output in encoder.get_outputs()]
        memory = dict(zip(names, encoder.run(names, {"input_ids": np.array([ids])} | mask), strict=True))
        answers.states.append(memory.pop("states"))
        past = {name.replace("memory", "past"): values[:, :, :0] for name, values in memory.items()}
        fed = {"ids": np.array([[START, *target[:-1]]]), "past_length": np.array(0)}
        logits = np.multiply(*decoder.run(["unscaled_logits", "logit_scales"], fed | mask | memory | past))
        answers.log_probs.append(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    return answers
