"""Every Hugging Face family and file form, exported, against the model that wrote the files."""

import numpy as np
import pytest
import torch

import t5_export
from tests.builders.huggingface import PROMPTS
from tests.builders.huggingface_forms import FORMS
from tests.columns import to_rows, without_padding

LENGTH = 12
# A form only matters to the reader, so each goes through the target that is quicker to write.
QUICK = {(name, "onnx") for name in FORMS} | {("umt5", "saved_model"), ("byt5", "saved_model")}
ALSO_TRITON = {"mt5_saved_by_transformers_5", "lora_with_a_resized_head"}
# transformers cannot tell what model this config is of.
BEYOND_TRANSFORMERS = {"pytorch_bin_of_2020"}


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=() if (name, target) in QUICK else pytest.mark.thorough)
        for name in FORMS
        for target in ("onnx", "saved_model", *(["triton"] if name in ALSO_TRITON else []))
    ],
)
@torch.no_grad()
def test_an_export_answers_as_the_model_that_was_saved(name, target, tmp_path, in_process):
    form = FORMS[name](tmp_path / "source")
    length = None if name == "encoder_only" else LENGTH
    result = t5_export.export(
        form.source, tmp_path / "export", target=target, max_decode_length=length, **form.options
    )
    assert result.report.oracle.startswith("transformers") or name in BEYOND_TRANSFORMERS, (
        result.report.caveat
    )
    export = t5_export.load(result.path)
    encoded = [form.tokenizer(text, return_tensors="pt") for text in PROMPTS]
    means = [form.network.encoder(**inputs)[0][0].mean(0) for inputs in encoded]
    np.testing.assert_allclose(export.embed(PROMPTS), torch.stack(means), atol=1e-4)
    if name == "encoder_only":
        return

    rows = map(without_padding, to_rows(export.run("score", {"inputs": PROMPTS, "targets": PROMPTS[::-1]})))
    for row, inputs, labels in zip(rows, encoded, (x.input_ids for x in encoded[::-1]), strict=True):
        assert (row["input_ids"], row["target_ids"]) == (inputs.input_ids[0].tolist(), labels[0].tolist())
        log_probs = form.network(**inputs, labels=labels).logits.log_softmax(-1).gather(-1, labels[..., None])
        np.testing.assert_allclose(row["token_log_probs"], log_probs.flatten(), atol=1e-4, rtol=0)

    batch = form.tokenizer(list(PROMPTS), padding=True, return_tensors="pt")
    generated = form.network.generate(**batch, max_new_tokens=LENGTH, use_cache=False).tolist()
    pieces = [
        form.tokenizer.convert_ids_to_tokens([i for i in ids if 2 < i < len(form.tokenizer)])
        for ids in generated
    ]
    texts = [form.tokenizer.convert_tokens_to_string(row) for row in pieces]
    assert len(set(texts)) > 2, "the model is too dull to tell a wrong export from a right one"
    assert export.predict(PROMPTS) == texts
