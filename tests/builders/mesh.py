"""Tiny seeded Mesh-TF model directories, and what the real t5 makes of them.

Every function runs t5 in a worker process, which takes some ten seconds: ask for all that a test
module needs in one call, or use `model_dir`, which builds every architecture once for each run.
"""

import functools
import io
import os
import random
import tempfile
import zlib
from pathlib import Path

import numpy as np

from t5_export.system.isolation import (
    run,  # Bound now: the `in_process` fixture must not bring t5 into pytest.
)
from tests.fixtures.sharing import built_once

STEP = 100
INPUT_LENGTH, TARGET_LENGTH = 48, 16
EXTRA_IDS = 100
SENTINELS = f"SentencePieceVocabulary.extra_ids = {EXTRA_IDS}"
PROMPTS = [
    "the quick brown fox jumps over the lazy dog",
    "translate English to German: that is good.",
    "a",
    "summarize: seven wizards box with five jolly zebras",
    "the <extra_id_0> walks in <extra_id_1> park",
    "Where is my 2nd cup of coffee?",
]

_TINY = f"""
d_model = 32
d_ff = 48
d_kv = 12
num_heads = 2
num_layers = 2
utils.run.sequence_length = {{'inputs': {INPUT_LENGTH}, 'targets': {TARGET_LENGTH}}}
"""
_T5_1_0, _T5_1_1 = "models/t5.1.0.base.gin", "models/t5.1.1.base.gin"

# t5's own gin files, and bindings on top.
PLAIN = {
    "t5.1.0": ([_T5_1_0], "get_variable_dtype.master_dtype = 'float32'"),
    "t5.1.1": ([_T5_1_1], ""),
    "legacy_names": ([_T5_1_0], "LayerStack.dropout_rate = 0.1\nLayerStack.norm_epsilon = 1e-6"),
    "unequal_depth": (
        [_T5_1_1],
        "encoder/make_layer_stack.num_layers = 3\ndecoder/make_layer_stack.num_layers = 1",
    ),
    "bias_per_layer": (
        [_T5_1_1],
        "SelfAttention.relative_attention_type = 'bias'\nSelfAttention.relative_attention_num_buckets = 16\n"
        "DenseReluDense.activation = ['swish', 'linear']\nsublayer_rms_norm.epsilon = 0.01",
    ),
    "one_head": ([_T5_1_0], "num_heads = 1"),
    "bytes": ([_T5_1_1], ""),
}
BEYOND_PLAIN = {
    "talking_heads": (
        ["models/t5.1.th.base.gin"],
        "TalkingHeadsSelfAttention.key_size = 8\nTalkingHeadsSelfAttention.value_size = 8",
    ),
    "per_layer_widths": (
        [_T5_1_1],
        "num_layers = 1\n"
        "encoder/make_layer_stack.layers = [({'num_heads': 1}, @SelfAttention), "
        "({'hidden_size': 16}, @DenseReluDense), @SelfAttention, @DenseReluDense]",
    ),
    "shared_stacks": (["models/bi_v1_shared.gin"], ""),
    "learned_positions": (["models/bi_bert_base.gin"], "Unitransformer.max_length = 64"),
    "decoder_only": (["models/lm_v1.gin"], ""),
    "prefix_lm": (["models/lm_v1_ifa.gin"], "utils.run.model_type = 'delimited_lm'"),
    # Its tensors are plain T5's to the last one: only the config tells.
    "scaled_queries": ([_T5_1_1], "SelfAttention.fold_scaling_into_initializer = False"),
}
ARCHITECTURES = PLAIN | BEYOND_PLAIN


def model_dir(name="t5.1.0"):
    """A directory that every test shares: copy it before changing it."""
    return built_once("mesh-models", _build_all) / name


def _build_all(root):
    build(root, ARCHITECTURES)
    return root


def build(root, architectures):
    """Writes root/NAME for each NAME: (gin files, bindings)."""
    run(_build, str(root), dict(architectures))


def build_from_config(directory, config, bindings="", vocab_size=32_100):
    """Random weights in the shapes of someone's operative config, which is not copied."""
    run(_build_from_config, str(directory), str(config), bindings, vocab_size)


def upstream_export(directory, export_dir, batch_size=1, v1_behavior=True, **options):
    """The directory that the real `MtfModel.export` writes, greedy unless `options` say otherwise.

    `v1_behavior` is how t5's own command runs: reference variables and TensorFlow 1's loops.
    """
    return upstream_exports(directory, export_dir, [{"batch_size": batch_size, **options}], v1_behavior)[0]


def upstream_exports(directory, export_dir, option_sets, v1_behavior=True):
    return [Path(path) for path in run(_export, str(directory), str(export_dir), option_sets, v1_behavior)]


def upstream_predictions(jobs):
    """`MtfModel.predict`, one prompt at a time, for each (directory, prompts, options)."""
    return run(_predict, [(str(directory), prompts, options) for directory, prompts, options in jobs])


@functools.cache
def sentencepiece_model(pieces=156, seed=0):
    """With its 100 sentinels, the default fills an embedding of 256 rows."""
    import sentencepiece

    words = " ".join(PROMPTS).replace("<extra_id_0>", "").replace("<extra_id_1>", "").split()
    words += "ab cd house tree river stone green small under never always 0 1 3 4 5 6 7 8 9 , ! ä ß".split()  # noqa: SIM905
    chooser = random.Random(seed)
    lines = [
        " ".join(chooser.choice(words) + chooser.choice(["", "", "s", "ing", "ed"]) for _ in range(8))
        for _ in range(300)
    ]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=pieces,
        model_type="bpe",
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def lively_values(name, shape):
    """Random values under which outputs wander, depend on the prompt and sometimes end."""
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    if name.endswith("/scale") and "block_" not in name:
        # With a positive final scale, a tied model only repeats its last token.
        return np.sign(values) * (1 + 0.3 * np.abs(values))
    if name.endswith("/scale"):
        return 1 + 0.3 * values
    if name.endswith("/embedding"):
        values[1] *= 2
        return values
    if name.endswith("logits/kernel"):
        values[:, 1] *= 2
    if "relative_attention_bias" in name or "positional_embedding" in name:
        return values
    gain = 0.5 if name.endswith(("/q", "/q/kernel")) else 1
    return values * np.float32(gain * shape[0] ** -0.5)


def _build(root, architectures):
    from tools import mesh_writer

    for name, (gin_files, bindings) in architectures.items():
        directory = os.path.join(root, name)
        mesh_writer.configure(gin_files, _TINY + bindings)
        size = 259 if name == "bytes" else 156 + EXTRA_IDS
        mesh_writer.write_model_dir(directory, size, lively_values, STEP, with_slots=name == "t5.1.1")
        with open(Path(directory, "operative_config.gin"), "a") as config:
            config.write("\nrun.vocabulary = @ByteVocabulary()\n" if name == "bytes" else f"\n{SENTINELS}\n")
        if name != "bytes":
            Path(directory, "sentencepiece.model").write_bytes(sentencepiece_model())


def _build_from_config(directory, config, bindings, vocab_size):
    from tools import mesh_writer

    mesh_writer.configure([])
    import gin

    lines = Path(config).read_text().splitlines(keepends=True)
    gin.parse_config("".join(line for line in lines if not line.startswith("import ")), skip_unknown=True)
    gin.parse_config(bindings)
    mesh_writer.write_model_dir(directory, vocab_size, lively_values, STEP)
    os.remove(os.path.join(directory, "operative_config.gin"))


def _upstream_model(directory, batch_size):
    from t5_export.mesh_tf import patches

    patches.apply()
    import gin
    import seqio
    import t5.models

    gin.clear_config()
    gin.external_configurable(seqio.ByteVocabulary)
    gin.parse_config_file(os.path.join(directory, "operative_config.gin"), ["SentencePieceVocabulary"])
    lengths = gin.query_parameter("run.sequence_length")
    gin.bind_parameter("Bitransformer.decode.max_decode_length", lengths["targets"])
    gin.bind_parameter("Unitransformer.sample_autoregressive.max_steps", lengths["targets"])
    model = t5.models.MtfModel(
        directory,
        tpu=None,
        batch_size=batch_size,
        sequence_length=lengths,
        model_type=gin.query_parameter("run.model_type"),
    )
    pieces = os.path.join(directory, "sentencepiece.model")
    if os.path.exists(pieces):
        return model, seqio.SentencePieceVocabulary(pieces, EXTRA_IDS)
    return model, seqio.ByteVocabulary()


def _export(directory, export_dir, option_sets, v1_behavior):
    if v1_behavior:
        import tensorflow as tf

        tf.compat.v1.disable_v2_behavior()
    paths = []
    for options in option_sets:
        options = {"temperature": 0.0, **options}
        model, vocabulary = _upstream_model(directory, options.pop("batch_size", 1))
        paths.append(os.fsdecode(model.export(export_dir, vocabulary=vocabulary, **options)))
    return paths


def _predict(jobs):
    import ast

    results = []
    for directory, prompts, options in jobs:
        model, vocabulary = _upstream_model(directory, 1)
        with tempfile.TemporaryDirectory() as scratch:
            inputs, outputs = Path(scratch, "inputs"), Path(scratch, "outputs")
            inputs.write_text("".join(f"{prompt}\n" for prompt in prompts))
            model.predict(str(inputs), str(outputs), vocabulary=vocabulary, **{"temperature": 0.0, **options})
            (written,) = Path(scratch).glob("outputs-*")
            # Mesh-TF writes each answer as the repr of its bytes.
            results.append([ast.literal_eval(line).decode() for line in written.read_text().splitlines()])
    return results
