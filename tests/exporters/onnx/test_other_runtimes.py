"""The documented graphs give transformers' logits in runtimes that we did not tune for."""

import numpy as np
import pytest

from tests.builders.huggingface import PROMPTS

BEAMS, STEPS = 2, (3, 1, 2)


def in_onnx_runtime(path):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def in_the_reference_evaluator(path):
    import onnx.reference

    evaluator = onnx.reference.ReferenceEvaluator(onnx.load(path))
    return lambda inputs: dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))


def in_openvino(path):
    # Install it with --no-deps: it would bring openvino-telemetry, and works without.
    openvino = pytest.importorskip("openvino")
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    return lambda inputs: {name: x for port, x in compiled(inputs).items() for name in port.get_names()}


@pytest.mark.parametrize("capacity", [0, 4, 9])
@pytest.mark.parametrize(
    "opened",
    [in_onnx_runtime, in_the_reference_evaluator, pytest.param(in_openvino, marks=pytest.mark.thorough)],
)
def test_the_logits_are_transformers(portable, opened, capacity):
    import torch

    encoder, decoder = (opened(f"{portable.path}/{name}.onnx") for name in ("encoder", "decoder"))
    encoded = portable.encode(PROMPTS[:3])
    rows = len(encoded.input_ids) * BEAMS
    ids = np.random.default_rng(0).integers(portable.model.config.vocab_size, size=(rows, sum(STEPS)))
    repeated = {name: encoded[name].repeat_interleave(BEAMS, 0) for name in ("input_ids", "attention_mask")}
    expected = portable.model(**repeated, decoder_input_ids=torch.tensor(ids)).logits.detach().numpy()

    mask = encoded.attention_mask.numpy()
    found = encoder({"input_ids": encoded.input_ids.numpy(), "attention_mask": mask})
    memory = {name: x for name, x in found.items() if name.startswith("memory.")}
    _, heads, _, head_size = memory["memory.0.keys"].shape
    unused = np.full((rows, heads, capacity, head_size), np.nan, np.float32)
    past, length = {name.replace("memory", "past"): unused for name in memory}, 0
    for new in STEPS:
        fed = {
            "ids": ids[:, length : length + new].copy(),
            "past_length": np.array(length),
            "attention_mask": mask,
        }
        found = decoder(fed | memory | past)
        logits = (found["unscaled_logits"] * found["logit_scales"]).reshape(rows, new, -1)
        np.testing.assert_allclose(logits, expected[:, length : length + new], atol=1e-3)
        past, length = {name: found[name.replace("past", "present")] for name in past}, length + new
        assert past["past.0.keys"].shape[2] == max(capacity, length)
