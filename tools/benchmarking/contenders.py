"""Each contender: how its files are made, and how it turns texts into texts, as well as it can."""

import dataclasses
import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from tools.benchmarking import adapters

Answer = Callable[[list[str], int | None], list[str]]  # Texts, and a beam size or None for its own settings.

MAX_INPUT_LENGTH, MAX_DECODE_LENGTH = 512, 128
BATCH_SIZE = 16
_FILE_BATCH_SIZE = 64
_EMBEDDING_BATCH_SIZE = 16  # On two cores of a Zen 5, 8 took a tenth longer in bfloat16, and 32 two fifths.
_GPU_BATCH_SIZES = (64, 128, 256, 512, 1024)
_OWN_INPUT_LENGTH = 1024  # BART's and Pegasus's.
REPORT_LENGTH = 8192  # What a LongT5 reads.


@dataclasses.dataclass(frozen=True)
class Contender:
    prepare: Callable[[str, str], None]  # The model's name, and a directory to fill.
    load: Callable[[str, int], Answer]  # That directory, and the thread count.
    skips: tuple[str, ...] = ()
    is_ours: bool = False
    only_embeds: bool = False  # Then its answers are vectors.
    # The module and the flags that a user would convert a {model} into a {directory} with.
    command: tuple[str, ...] = ()
    folder: str = ""  # Of its files, if they are another contender's.
    placement: tuple[tuple[str, Any], ...] = ()  # Of one of ours: `load`'s device and dtype.
    adapters: tuple[str, ...] = ()  # Each HTTP client asks for one of its own.


def _generates(model: str) -> bool:
    import transformers

    return transformers.AutoConfig.from_pretrained(model).architectures != ["T5EncoderModel"]


def _input_length(model: str) -> int:
    import transformers

    is_long = transformers.AutoConfig.from_pretrained(model).model_type == "longt5"
    return REPORT_LENGTH if is_long else MAX_INPUT_LENGTH


def _export(model: str, directory: str, **options: Any) -> None:
    import transformers

    import t5_export

    # With beams it has settings of its own. transformers 5 leaves an unset number as None.
    if _generates(model) and transformers.GenerationConfig.from_pretrained(model).num_beams in (1, None):
        options |= {"max_input_length": _input_length(model), "max_decode_length": MAX_DECODE_LENGTH}
    t5_export.export(model, directory, **options)


def _load_export(directory: str, threads: int, adapter: str = "", **placement: Any) -> Answer:
    import t5_export

    loaded = t5_export.load(directory, threads=threads, **placement)
    predict: Any = functools.partial(loaded.predict, adapter=adapter) if adapter else loaded.predict
    return lambda texts, beams: predict(texts) if beams in (1, None) else predict(texts, beam_size=beams)


def _save_tokenizer(model: str, directory: str) -> None:
    import transformers

    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(directory)
    transformers.GenerationConfig.from_pretrained(model).save_pretrained(directory)


def _convert_to_ctranslate2(model: str, directory: str, quantization: str) -> None:
    import ctranslate2

    ctranslate2.converters.TransformersConverter(model).convert(
        directory, quantization=quantization, force=True
    )
    _save_tokenizer(model, directory)


def _load_ctranslate2(directory: str, threads: int, on_gpu: bool = False) -> Answer:
    # Its converters would import torch and transformers, which a serving host does not have.
    sys.modules.update(dict.fromkeys(("torch", "transformers")))  # type: ignore[arg-type]
    import ctranslate2
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(os.path.join(directory, "tokenizer.json"))

    @functools.cache
    def translator(is_file: bool) -> Any:
        if on_gpu:
            return ctranslate2.Translator(directory, device="cuda", compute_type="bfloat16")
        # On a file it is much faster with one batch on each thread.
        within, between = (1, threads) if is_file else (threads, 1)
        return ctranslate2.Translator(directory, intra_threads=within, inter_threads=between)

    def answer(texts: list[str], beams: int | None, batch_size: int = _FILE_BATCH_SIZE) -> list[str]:
        tokenizer.enable_truncation(MAX_INPUT_LENGTH if beams else _OWN_INPUT_LENGTH)
        settings = {"beam_size": beams, "max_decoding_length": MAX_DECODE_LENGTH}
        results = translator(len(texts) > BATCH_SIZE).translate_batch(
            [tokenizer.encode(text).tokens for text in texts],
            max_batch_size=batch_size,
            **(settings if beams else _own_ctranslate2_settings(directory)),
        )
        return [
            tokenizer.decode([tokenizer.token_to_id(piece) or 0 for piece in r.hypotheses[0]])
            for r in results
        ]

    return _at_its_best_batch_size(answer) if on_gpu else answer


def _at_its_best_batch_size(answer: Callable[[list[str], int | None, int], list[str]]) -> Answer:
    """Tries every size on the first file that it gets, which is the warm-up's."""
    seconds: dict[int, float] = {}

    def tuned(texts: list[str], beams: int | None) -> list[str]:
        if len(texts) > _GPU_BATCH_SIZES[0] and not seconds:
            for size in _GPU_BATCH_SIZES:
                start = time.perf_counter()
                try:
                    answer(texts, beams, size)
                except RuntimeError as error:
                    if "out of memory" not in str(error):
                        raise
                    break
                seconds[size] = time.perf_counter() - start
            print(
                "Seconds by batch size:", {size: round(s, 2) for size, s in seconds.items()}, file=sys.stderr
            )
        return answer(texts, beams, min(seconds, key=seconds.__getitem__, default=_GPU_BATCH_SIZES[0]))

    return tuned


def _own_ctranslate2_settings(directory: str) -> dict[str, Any]:
    with open(os.path.join(directory, "generation_config.json"), encoding="utf-8") as text:
        own = json.load(text)
    return {
        "beam_size": own["num_beams"],
        "length_penalty": own["length_penalty"],
        "no_repeat_ngram_size": own["no_repeat_ngram_size"],
        # transformers counts the start token.
        "min_decoding_length": own["min_length"] - 1,
        "max_decoding_length": own["max_length"] - 1,
    }


def _model_class(library: str) -> Any:
    if library == "optimum":
        from optimum.onnxruntime import ORTModelForSeq2SeqLM

        return ORTModelForSeq2SeqLM
    import transformers

    return transformers.AutoModelForSeq2SeqLM


def _save_pretrained(model: str, directory: str, library: str) -> None:
    _model_class(library).from_pretrained(
        model, **({"export": True} if library == "optimum" else {})
    ).save_pretrained(directory)
    _save_tokenizer(model, directory)


def _load_pretrained(directory: str, threads: int, library: str, gpu_dtype: str = "") -> Answer:
    import onnxruntime
    import torch
    import transformers

    # Under Optimum torch only picks tokens, and its idle threads would spin against ONNX Runtime's.
    torch.set_num_threads(1 if library == "optimum" else threads)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    model = _model_class(library).from_pretrained(
        directory, **({"session_options": options} if library == "optimum" else {})
    )
    if gpu_dtype:
        model.to("cuda", getattr(torch, gpu_dtype))
    tokenizer, input_length = transformers.AutoTokenizer.from_pretrained(directory), _input_length(directory)

    # It keeps finished rows to the end, so on a CPU smaller batches serve it better.
    def answer(texts: list[str], beams: int | None, batch_size: int = _FILE_BATCH_SIZE // 2) -> list[str]:
        longest = input_length if beams else _OWN_INPUT_LENGTH
        settings = (
            {"num_beams": beams, "do_sample": False, "max_new_tokens": MAX_DECODE_LENGTH} if beams else {}
        )
        answers: dict[str, str] = {}
        ordered = sorted(texts, key=len)
        for start in range(0, len(texts), batch_size):
            batch = ordered[start : start + batch_size]
            inputs = tokenizer(batch, return_tensors="pt", padding=True, truncation=True, max_length=longest)
            ids = model.generate(**inputs.to(model.device), **settings).tolist()
            outputs = tokenizer.batch_decode(
                ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            answers.update(zip(batch, outputs, strict=True))
        return [answers[text] for text in texts]

    return _at_its_best_batch_size(answer) if gpu_dtype else answer


def _save_sentence_transformer(model: str, directory: str) -> None:
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(model, device="cpu").save(directory)


def _load_sentence_transformer(directory: str, threads: int, dtype: str) -> Answer:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(directory, device="cpu").to(getattr(torch, dtype))
    return lambda texts, _: list(model.encode(texts, batch_size=_EMBEDDING_BATCH_SIZE))


def _export_upstream(model: str, directory: str) -> None:
    checkpoint = os.path.join(directory, "checkpoint")
    command = [
        sys.executable,
        "-m",
        "tools.make_mesh_checkpoint",
        f"--model_dir={model}",
        f"--output_dir={checkpoint}",
    ]
    subprocess.run(command, check=True)
    import t5_export

    t5_export.patch_t5()
    import gin
    import t5.data
    import t5.models
    import tensorflow.compat.v1 as tf

    tf.disable_v2_behavior()
    vocabulary = t5.data.SentencePieceVocabulary(os.path.join(checkpoint, "sentencepiece.model"), 100)
    with open(os.path.join(checkpoint, "operative_config.gin"), "a") as config:
        config.write(f"\nBitransformer.decode.max_decode_length = {MAX_DECODE_LENGTH}\n")
        config.write("get_variable_dtype.activation_dtype = 'float32'\n")
    for size in (1, BATCH_SIZE):
        gin.clear_config()
        lengths = {"inputs": MAX_INPUT_LENGTH, "targets": MAX_DECODE_LENGTH}
        mesh_model = t5.models.MtfModel(checkpoint, tpu=None, batch_size=size, sequence_length=lengths)
        mesh_model.export(os.path.join(directory, f"batch-{size}"), temperature=0.0, vocabulary=vocabulary)


def _load_upstream(directory: str, threads: int) -> Answer:
    import t5_export

    by_size = {
        size: t5_export.load(os.path.join(directory, f"batch-{size}"), threads=threads)
        for size in (1, BATCH_SIZE)
    }
    return lambda texts, beams: by_size[len(texts)].predict(texts)


def _ours(**options: Any) -> Contender:
    flags = (f"--{name}={value}" for name, value in options.items())
    command = ("t5_export.main", *flags, "--model_dir={model}", "--export_dir={directory}")
    return Contender(functools.partial(_export, **options), _load_export, is_ours=True, command=command)


def _ctranslate2(quantization: str, on_one_thread: bool = False) -> Contender:
    convert = functools.partial(_convert_to_ctranslate2, quantization=quantization)
    if on_one_thread:  # Where waking a thread is slow, as in some virtual machines, this is its best.
        return Contender(
            convert, lambda directory, _: _load_ctranslate2(directory, 1), skips=("file", "file_beams")
        )
    flags = (f"--quantization={quantization}", "--model={model}", "--output_dir={directory}")
    return Contender(convert, _load_ctranslate2, command=("ctranslate2.converters.transformers", *flags))


def _pretrained(library: str) -> Contender:
    return Contender(
        functools.partial(_save_pretrained, library=library),
        functools.partial(_load_pretrained, library=library),
    )


def _sentence_transformers(dtype: str) -> Contender:
    load = functools.partial(_load_sentence_transformer, dtype=dtype)
    return Contender(_save_sentence_transformer, load, only_embeds=True, folder="sentence-transformers")


def _ours_on_a_gpu(dtype: str) -> Contender:
    placement: dict[str, Any] = {"device": "cuda", "dtype": dtype}
    export, load = functools.partial(_export, target="onnx"), functools.partial(_load_export, **placement)
    return Contender(export, load, is_ours=True, folder="onnx-float32", placement=tuple(placement.items()))


def _transformers_on_a_gpu(dtype: str) -> Contender:
    load = functools.partial(_load_pretrained, library="transformers", gpu_dtype=dtype)
    return dataclasses.replace(_pretrained("transformers"), load=load, folder="transformers")


def usual_on(device: str) -> list[str]:
    if device == "cpu":
        return list(_ON_A_CPU)
    probe = (
        "import ctypes, ctranslate2 as c; ctypes.CDLL('libcublas.so.12'); assert c.get_cuda_device_count()"
    )
    if subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode:
        print("CTranslate2 is left out: it needs its package, a GPU and libcublas.so.12.", file=sys.stderr)
        return ["cuda-bfloat16", "transformers-cuda-bfloat16"]
    return ["cuda-bfloat16", "transformers-cuda-bfloat16", "ctranslate2-cuda-bfloat16"]


_ON_A_CPU = {
    "onnx-int8": _ours(target="onnx", quantize="int8"),
    "onnx-int4": _ours(target="onnx", quantize="int4"),
    "onnx-float32": _ours(target="onnx"),
    "saved-model": _ours(),
    "saved-model-bfloat16": _ours(quantize="bfloat16"),
    "ctranslate2-int8": _ctranslate2("int8"),
    "ctranslate2-int8-1-thread": _ctranslate2("int8", on_one_thread=True),
    "ctranslate2-float32": _ctranslate2("float32"),
    "ctranslate2-float32-1-thread": _ctranslate2("float32", on_one_thread=True),
    "optimum": _pretrained("optimum"),
    "transformers": _pretrained("transformers"),
    "mtf-model-export": Contender(
        _export_upstream, _load_upstream, skips=("beam", "file", "file_beams", "load")
    ),
}
CONTENDERS = _ON_A_CPU | {
    "onnx-int8-draft": _ours(target="onnx", quantize="int8", draft="google-t5/t5-small"),
    adapters.MERGED: Contender(
        functools.partial(adapters.prepare, _export, is_merged=True), _load_export, is_ours=True
    ),
    adapters.APART: Contender(
        functools.partial(adapters.prepare, _export, is_merged=False),
        functools.partial(_load_export, adapter=adapters.NAMES[0]),
        is_ours=True,
        adapters=adapters.NAMES,
    ),
    "sentence-transformers-float32": _sentence_transformers("float32"),
    "sentence-transformers-bfloat16": _sentence_transformers("bfloat16"),
    "cuda-bfloat16": _ours_on_a_gpu("bfloat16"),
    "cuda-float32": _ours_on_a_gpu("float32"),
    "transformers-cuda-bfloat16": _transformers_on_a_gpu("bfloat16"),
    "transformers-cuda-float32": _transformers_on_a_gpu("float32"),
    "ctranslate2-cuda-bfloat16": Contender(
        _ctranslate2("float32").prepare,
        functools.partial(_load_ctranslate2, on_gpu=True),
        folder="ctranslate2-float32",
    ),
}
