"""What tools/check_gpu.sh runs. A check that fails does not stop the others, since a GPU's time is dear."""

import contextlib
import functools
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from sentencepiece import sentencepiece_model_pb2

import t5_export
from tests.builders import huggingface
from tests.runtime.backends import devices
from tools.benchmarking import worker, workloads

_T5_SMALL = {"d_model": 512, "d_kv": 64, "num_heads": 8, "d_ff": 2048, "num_layers": 6}
_SEARCHES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "beams": {"beam_size": 4, "no_repeat_ngram_size": 2},
    "sampling": {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3, "seed": 1},
}
_ROWS, _TOKENS = (2, 2) if devices.IS_INTERPRETED else (48, 40)
_ALIKE = 0.9  # Of outputs. A close choice of token may go the other way.


def _random_model(directory: Path) -> str:
    pieces = sentencepiece_model_pb2.ModelProto.FromString(huggingface.sentencepiece_model())
    size, shape = (200, {"num_layers": 1}) if devices.IS_INTERPRETED else (32_000, _T5_SMALL)
    for number in range(size - len(pieces.pieces)):
        pieces.pieces.add(piece=f"▁filler{number}", score=-5)
    directory.mkdir()
    (directory / "spiece.model").write_bytes(pieces.SerializeToString())
    transformers.T5TokenizerFast.from_pretrained(directory).save_pretrained(directory)
    model = huggingface.tiny_model(size + 128, **shape)
    # It writes no padding, end or sentinel. So every contender's outputs are as long, and all text.
    model.shared.weight.data[[0, 1, *range(size, size + 128)]] *= 0.01
    model.save_pretrained(directory)
    return str(directory)


def _checks(export: str, models: contextlib.ExitStack) -> dict[str, Callable[[], str]]:
    """Against the export on the CPU, which was verified against transformers as it was made."""
    texts = workloads.build(None, None, _ROWS)["file"].requests[0]
    targets, cpu = [text[-2 * _TOKENS :] for text in texts], t5_export.load(export)

    def load(dtype: str, **placement: Any) -> Any:
        with devices.a_gpu():
            model = t5_export.load(export, device="cuda", dtype=dtype, **placement)
        return models.enter_context(contextlib.closing(model))

    gpu = functools.cache(load)

    def scores(dtype: str, tolerance: float) -> str:
        ours, theirs = (
            model.run("score", {"inputs": texts, "targets": targets}) for model in (gpu(dtype), cpu)
        )
        error = np.abs(ours["token_log_probs"] - theirs["token_log_probs"]).sum() / np.count_nonzero(
            theirs["token_log_probs"]
        )
        assert error < tolerance, error
        return f"a token's log-probability is off by {error:.2g} on average"

    def outputs(model: Any, copies: int = 1, **options: Any) -> str:
        options["max_decode_length"] = _TOKENS
        expected = cpu.predict(texts, **options)
        assert any(expected), "this model writes nothing to compare"
        pairs = zip(model.predict(texts * copies, **options), expected * copies, strict=True)
        share = np.mean([ours == theirs for ours, theirs in pairs])
        assert share >= _ALIKE, share
        return f"{share:.0%} of the outputs are the CPU's"

    def reloaded() -> str:
        old, new = load("float32"), load("float32", cache_tokens=1024)
        old.close()
        return outputs(new)

    return {
        "scores in float32": lambda: scores("float32", 1e-4),
        "scores in bfloat16": lambda: scores("bfloat16", 0.1),
        **{name: lambda own=own: outputs(gpu("float32"), **own) for name, own in _SEARCHES.items()},  # type: ignore[misc]
        "a full batch": lambda: outputs(gpu("float32"), 2 if devices.IS_INTERPRETED else 16),
        "small caches, after another model has closed": reloaded,
    }


def _passes(name: str, check: Callable[[], str]) -> bool:
    try:
        print(f"ok    {name}: {check()}", flush=True)
    except Exception:
        print(f"FAIL  {name}\n{traceback.format_exc()}", flush=True)
        return False
    return True


def main(model: str = "", *flags: str) -> int:
    start = time.monotonic()
    warnings.simplefilter("ignore", t5_export.LossWarning)
    with tempfile.TemporaryDirectory() as scratch:
        model = model or _random_model(Path(scratch, "random-t5"))
        export = worker.prepared("cuda-float32", model, scratch)
        with contextlib.ExitStack() as models:  # The benchmark needs their memory.
            passed = [_passes(*check) for check in _checks(export, models).items()]
        usual = ["--device=cuda", "--rounds=2", "--file_rounds=1", "--workloads", "short", "beam", "file"]
        if devices.IS_INTERPRETED:
            usual = ["--rounds=1", "--workloads", "short", "--contenders", "onnx-float32", "transformers"]
        command = [sys.executable, "-m", "tools.benchmark", f"--model={model}", f"--work_dir={scratch}"]
        passed.append(subprocess.run([*command, *usual, *flags]).returncode == 0)
    print(f"{sum(passed)} of {len(passed)} parts passed, in {time.monotonic() - start:.0f} s.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
