"""Pretrained models from the hub, against transformers on real news text."""

import numpy as np
import pytest
import sacrebleu

import t5_export
from tests.fixtures.exports import TARGETS, Reference

pytestmark = [pytest.mark.real_weights, pytest.mark.thorough]


@pytest.fixture(scope="module", params=["google-t5/t5-small", "google/flan-t5-small", "google-t5/t5-base"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def models(name, tmp_path_factory):
    # As transformers is asked, since Flan-T5-Small often repeats itself for ever.
    settings = {"max_decode_length": 128}
    exported = {x: t5_export.export(name, tmp_path_factory.mktemp(x), target=x, **settings) for x in TARGETS}
    return {target: t5_export.load(result.path) for target, result in exported.items()}


@pytest.fixture(scope="module")
def pairs(ntrex):
    chosen = zip(ntrex["en"][:200], ntrex["de"][:200], strict=True)
    return sorted(
        (("translate English to German: " + en, de) for en, de in chosen), key=lambda pair: len(pair[0])
    )


@pytest.mark.parametrize(("beams", "least_share"), [(1, 0.99), (4, 0.98)])
def test_text_is_transformers(name, models, pairs, beams, least_share):
    pairs = pairs[:: 10 if name.endswith("base") else 1]
    reference, texts = Reference(name), [text for text, _ in pairs]
    batches = (texts[start : start + 20] for start in range(0, len(texts), 20))
    expected = [text for batch in batches for text in reference.generate(batch, 128, num_beams=beams)[0]]

    def bleu(outputs):
        return round(sacrebleu.corpus_bleu(outputs, [[german for _, german in pairs]]).score, 2)

    for target, model in models.items():
        found = model.predict(texts, beam_size=beams) if beams > 1 else model.predict(texts)
        same = sum(a == b for a, b in zip(found, expected, strict=True))
        print(f"{name}, {target}, {beams} beams: {same} equal, BLEU {bleu(found)} against {bleu(expected)}")
        assert same >= least_share * len(texts)


def test_the_languages_choose_a_task_prefix(name, models, ntrex):
    texts = ntrex["en"][:3]
    expected = Reference(name).generate([f"translate English to French: {text}" for text in texts], 128)[0]
    for model in models.values():
        assert model.predict(texts, target_language="fr") == expected


def test_log_probabilities_and_embeddings_are_transformers(name, models, pairs):
    reference = Reference(name)
    texts, targets = zip(*pairs[:: 20 if name.endswith("base") else 5], strict=True)
    expected, inputs = reference.log_probs(texts, targets), reference.encode(texts)
    states, mask = (
        reference.model.encoder(**inputs).last_hidden_state.detach(),
        inputs.attention_mask[..., None],
    )
    for target, model in models.items():
        found = model.run("score", {"inputs": texts, "targets": targets})["token_log_probs"]
        print(f"{name}, {target}: largest difference {np.abs(found - expected).max():.1e}")
        np.testing.assert_allclose(found, expected, atol=1e-3)
        np.testing.assert_allclose(model.embed(texts), (states * mask).sum(1) / mask.sum(1), atol=1e-3)


def test_batches_sentinels_and_drafted_summaries(name, models, ntrex):
    document = "summarize: " + " ".join(ntrex["en"][:10])
    masked = "The <extra_id_0> walks in <extra_id_1> park"
    expected = Reference(name).generate([document, masked], 128)[0]
    for model in models.values():
        assert model.predict([]) == []
        assert model.predict([document]) + model.predict([masked]) == expected
        assert set(model.predict(["translate English to German: Yes."] * 100)) == set(
            model.predict(["translate English to German: Yes."])
        )


def test_sentence_t5_embeds_as_sentence_transformers_does(ntrex, tmp_path):
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/sentence-t5-base", [*ntrex["en"][:40], " ".join(ntrex["en"][:8])]
    expected = SentenceTransformer(name, device="cpu").float().encode(texts)
    found = t5_export.load(t5_export.export(name, tmp_path, target="onnx").path).embed(texts)
    print(f"{name}: largest difference {np.abs(found - expected).max():.1e}")
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.in_ci
def test_t5_small_translates_a_few_sentences_as_transformers_does(in_process, pairs, tmp_path):
    texts, reference = [text for text, _ in pairs[:96:8]], Reference("google-t5/t5-small")
    result = t5_export.export("google-t5/t5-small", tmp_path, target="onnx")
    assert result.report.oracle.startswith("transformers")
    model = t5_export.load(result.path)
    assert model.predict(texts) == reference.generate(texts, 128)[0]
    assert model.predict(texts, beam_size=4) == reference.generate(texts, 128, num_beams=4)[0]


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_a_bfloat16_saved_model_passes_the_gate_with_no_matrix_in_float(in_process, name, tmp_path):
    result = t5_export.export(name, tmp_path, quantize="bfloat16")
    assert result.report.oracle.startswith("transformers")
    assert not any("stay in float" in note for note in result.notes)
