"""Hugging Face's task formats and LangChain, each client with its default settings."""

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.errors import HfHubHTTPError
from scipy.special import softmax

from tests.builders.huggingface import PROMPTS
from tests.runtime.server.harness import Interpreter

langchain_huggingface = pytest.importorskip("langchain_huggingface")
langchain_openai = pytest.importorskip("langchain_openai")
TEXT, LABELS = PROMPTS[0], ["the house", "a fox", "Hello"]


def client_of(server):
    return huggingface_hub.InferenceClient(server.url, token="none")


def vectors(reference, texts):
    states = (reference.model.encoder(**reference.encode([x])).last_hidden_state[0] for x in texts)
    return np.array([state.mean(0).tolist() for state in states])


def test_translation_and_summarization_give_transformers_text(server, reference):
    client, [text] = client_of(server), reference.generate([TEXT])[0]
    assert client.translation(TEXT).translation_text == client.summarization(TEXT).summary_text == text
    [short], _ = reference.generate([TEXT], None, max_length=5, num_beams=2)
    given = {"generate_parameters": {"max_length": 5, "num_beams": 2}, "truncation": "do_not_truncate"}
    assert client.summarization(TEXT, **given, clean_up_tokenization_spaces=False).summary_text == short
    _, replies = server.call("/", {"inputs": PROMPTS, "options": {"wait_for_model": True}})
    assert [reply["translation_text"] for reply in replies] == [
        reference.generate([x])[0][0] for x in PROMPTS
    ]


def test_translation_takes_its_languages(start, onnx_server):
    client = client_of(start(Interpreter().served()))
    assert client.translation("Yes", src_lang="en", tgt_lang="de").translation_text == "YES"
    for refusing, cause in (
        (client, "unknown tgt_lang 'es'"),
        (client_of(onnx_server), "names no languages"),
    ):
        with pytest.raises(HfHubHTTPError, match=cause):
            refusing.translation("Yes", src_lang="en", tgt_lang="es")


def test_feature_extraction_and_similarity_give_transformers_vectors(server, reference):
    client, expected = client_of(server), vectors(reference, [TEXT, *LABELS])
    unit = expected / np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(client.feature_extraction(TEXT), expected[0], atol=1e-4)
    np.testing.assert_allclose(client.feature_extraction(LABELS, normalize=True), unit[1:], atol=1e-4)
    np.testing.assert_allclose(client.sentence_similarity(TEXT, LABELS), unit[1:] @ unit[0], atol=1e-4)
    assert "generated_text" in server.call("/", {"inputs": TEXT})[1][0]  # As curl sends it to TGI.


def test_zero_shot_classification_gives_transformers_probabilities(server, reference):
    for template in (None, "it is {}."):
        targets = [(template or "{}").format(label) for label in LABELS]
        expected = softmax([reference.log_probs([TEXT], [target]).sum() for target in targets])
        found = client_of(server).zero_shot_classification(TEXT, LABELS, hypothesis_template=template)
        assert [x.label for x in found] == [LABELS[i] for i in np.argsort(-expected)]
        np.testing.assert_allclose([x.score for x in found], sorted(expected, reverse=True), atol=1e-4)
    body = {"inputs": TEXT, "parameters": {"candidate_labels": LABELS, "hypothesis_template": template}}
    earlier, later = (
        server.call("/", body, {"User-Agent": f"a/1; hf_hub/{x}"})[1] for x in ("1.1.4", "1.1.5")
    )
    assert earlier["labels"] == [x.label for x in found]
    assert later == [{"label": x.label, "score": pytest.approx(x.score)} for x in found]
    with pytest.raises(HfHubHTTPError, match="multi_label"):
        client_of(server).zero_shot_classification(TEXT, LABELS, multi_label=True)


def test_a_client_that_sends_every_task_alike_is_told_to_name_it(onnx_server):
    headers = {"User-Agent": "unknown/None; hf_hub/0.27.1"}
    status, reply = onnx_server.call("/", {"inputs": TEXT}, headers)
    assert status == 422 and "/pipeline/TASK" in reply["error"]
    assert "translation_text" in onnx_server.call("/pipeline/translation", {"inputs": TEXT}, headers)[1][0]


def test_a_reply_names_the_model_that_answered(onnx_server):
    name = onnx_server.call("/v1/models")[1]["data"][0]["id"]
    for path, field in (("/v1/completions", "prompt"), ("/v1/embeddings", "input")):
        assert onnx_server.call(path, {field: "a", "model": "who"})[1]["model"] == name
    assert onnx_server.call("/v1/models/who")[1]["id"] == name
    assert onnx_server.call("/v1/models/who/metadata")[1]["model_spec"]["name"] == name


def test_langchains_text_models(server, reference):
    endpoint = langchain_huggingface.HuggingFaceEndpoint(endpoint_url=server.url)
    [text], _ = reference.generate([TEXT], endpoint.max_new_tokens)
    assert endpoint.invoke(TEXT) == "".join(endpoint.stream(TEXT)) == text
    where = {"base_url": f"{server.url}/v1", "api_key": "none"}
    assert langchain_openai.ChatOpenAI(**where).invoke(TEXT).content == reference.generate([TEXT])[0][0]
    assert isinstance(langchain_openai.OpenAI(**where).invoke(TEXT), str)  # It samples.


def test_langchains_embeddings_are_told_the_setting_that_mends_them(onnx_server, reference, monkeypatch):
    import openai
    import tiktoken

    # Stands in for OpenAI's vocabulary, which tiktoken would download.
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("cl100k_base", pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "encoding_for_model", lambda name: encoding)
    where = {"base_url": f"{onnx_server.url}/v1", "api_key": "none"}
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        langchain_openai.OpenAIEmbeddings(**where).embed_documents(LABELS)
    mended = langchain_openai.OpenAIEmbeddings(**where, check_embedding_ctx_length=False)
    np.testing.assert_allclose(mended.embed_documents(LABELS), vectors(reference, LABELS), atol=1e-4)
