"""Turns a checkpoint into a text-in, text-out model, checks it against the checkpoint's answers, and
publishes it as the next numeric version below --export_dir. The last line of stdout is its path.

It needs --model_dir and --export_dir, which MODEL and EXPORT_DIR stand for. --gin_file=export.gin gives
defaults for both: T5-Small, and exports/t5. Every setting has a gin binding. A flag wins over --gin_param,
and that over --gin_file."""

from collections.abc import Mapping
from typing import Any

from t5_export.cli.flags import Flag, of_option

GIN_FLAGS = (
    Flag("gin_file", list, None, "A gin file: a path, or a packaged one such as export.gin. Repeatable."),
    Flag("gin_param", list, None, "A gin binding, such as 'Decoding.top_k = 40'. Repeatable."),
    Flag("gin_location_prefix", list, None, "A directory in which to look for gin files. Repeatable."),
)
SOURCE_FLAGS = (
    Flag("model_dir", str, None, "A Mesh-TF, T5X, Hugging Face or ELMo directory, or a hub name."),
    Flag(
        "checkpoint_step",
        int,
        None,
        "Which step of a training run: Mesh-TF's or ELMo's model.ckpt-N, T5X's checkpoint_N, or a "
        "Trainer's checkpoint-N. By default, the run's final model or its highest complete step.",
    ),
    Flag(
        "vocabulary",
        str,
        None,
        "Replaces the checkpoint's tokenizer: a SentencePiece file, or a tokenizer's directory or hub name. "
        "A Hugging Face model also takes a tokenizer.json, and one of Mesh-TF or T5X the word bytes.",
    ),
    Flag(
        "weights",
        str,
        None,
        "A PyTorch file or a LoRA adapter to apply over --model_dir. For ELMo, the HDF5 file to read.",
    ),
    Flag(
        "adapter",
        list,
        None,
        "NAME=DIR: a LoRA to keep unmerged beside --model_dir, which a row chooses with the option adapter. "
        "For ONNX and Triton. Repeatable.",
    ),
    Flag(
        "ignore_setting",
        list,
        None,
        "A setting of the checkpoint to do without, such as num_beam_groups. Repeatable.",
    ),
    Flag("module_import", list, None, "A module that registers your tasks or gin configurables. Repeatable."),
    Flag("verify_inputs", str, None, "A file of your own inputs, one a line, to verify on."),
    Flag(
        "oracle",
        str,
        None,
        "What the answers are compared with. The default, auto, takes the checkpoint's own library "
        "wherever it is installed, and stops if that fails. numpy is a weaker check, which cannot see a "
        "misread checkpoint.",
        ("auto", "numpy"),
    ),
)
FLAGS = (
    *GIN_FLAGS,
    *SOURCE_FLAGS,
    Flag("export_dir", str, None, "Where versions are published. Earlier ones are never touched."),
    Flag("target", str, None, "What to write; saved_model by default.", ("saved_model", "onnx", "triton")),
    Flag(
        "engine",
        str,
        None,
        "How a SavedModel is made: native builds a graph from the weights, and estimator wraps Mesh-TF's "
        "own, slower one. The default, auto, takes native wherever it can.",
        ("auto", "estimator", "native"),
    ),
    Flag(
        "quantize",
        str,
        None,
        "How weights are stored. The default, none, is float32. int4 is for ONNX and Triton only. "
        "bfloat16 is for a SavedModel that is served on a CPU with AMX or AVX-512 BF16.",
        ("none", "bfloat16", "int8", "int4"),
    ),
    Flag(
        "draft",
        str,
        None,
        "A smaller model of the same vocabulary, whose guesses speed up a lone caller and change no answer. "
        "For ONNX and Triton.",
    ),
    Flag("portable", bool, None, "Insist on ONNX graphs of standard ops, which rules out --quantize."),
    *(
        of_option(name, "A request may say otherwise.")
        for name in ("beam_size", "temperature", "source_language", "target_language")
    ),
    Flag(
        "max_input_length",
        int,
        None,
        "The most tokens of an input. Giving it has longer text cut, unless you add --notruncate. "
        "By default, the checkpoint's own limit, or 2048 for a T5.",
    ),
    of_option("truncate", "On by default only if you or the checkpoint set the input's length."),
    of_option(
        "max_decode_length",
        "A request may say otherwise. By default, the checkpoint's own, or as many as a request may ask for.",
    ),
    Flag("prefix", str, None, "Text to put before every input, such as 'summarize: '."),
    Flag("choice", list, None, "Makes the export answer with the likeliest of these texts. Repeatable."),
    Flag("instance_key", bool, None, "Give a SavedModel a `key` input that passes through, for batch jobs."),
    Flag("reuse", bool, None, "Keep the newest version if the source and the settings have not changed."),
)


def run(options: Mapping[str, Any]) -> int:
    from t5_export.cli import gin_job
    from t5_export.pipeline import exporting
    from t5_export.system import progress

    result = exporting.run(gin_job.build(options))
    progress.say(f"\n{result}")
    print(result.path)
    return 0
