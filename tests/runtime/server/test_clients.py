"""Hugging Face's and OpenAI's own clients must get transformers' text, from either kind of export."""

import json

import huggingface_hub
import numpy as np
import pytest
import torch
from huggingface_hub.errors import ValidationError

from tests.builders.huggingface import PROMPTS
from tests.fixtures.exports import LENGTH
from tests.runtime.server.harness import with_options

openai = pytest.importorskip("openai")
text_generation = pytest.importorskip("text_generation")


def tgi_client(server):
    return huggingface_hub.InferenceClient(server.url, token="none")


def openai_client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def expectation(reference, prompt, length=LENGTH):
    """transformers' text, the ids that it wrote, and whether it ended by itself."""
    [text], found = reference.generate([prompt], length)
    ids = found.sequences[0, 1:].tolist()
    return text, ids, ids[-1] == reference.tokenizer.eos_token_id


@pytest.fixture(scope="module")
def long_case(reference):
    return max(((prompt, expectation(reference, prompt)[0]) for prompt in PROMPTS), key=lambda x: len(x[1]))


def test_tgi_gives_transformers_text_counts_and_finish_reason(server, reference):
    client, reasons = tgi_client(server), set()
    for prompt in PROMPTS:
        for length in (2, 64):
            text, ids, has_ended = expectation(reference, prompt, length)
            assert client.text_generation(prompt, max_new_tokens=length) == text
            assert "".join(client.text_generation(prompt, max_new_tokens=length, stream=True)) == text
            *_, last = client.text_generation(prompt, max_new_tokens=length, stream=True, details=True)
            assert (last.generated_text, last.details.generated_tokens) == (text, len(ids))
            assert last.details.input_length == reference.encode([prompt]).input_ids.numel()
            assert last.details.finish_reason == ("eos_token" if has_ended else "length")
            reasons.add(last.details.finish_reason)
    assert reasons == {"eos_token", "length"}


def test_tgi_gives_each_token_with_transformers_log_probability(onnx_server, reference, long_case):
    prompt, _ = long_case
    _, found = reference.generate([prompt])
    expected = reference.model.compute_transition_scores(found.sequences, found.scores, normalize_logits=True)
    client = tgi_client(onnx_server)
    events = list(client.text_generation(prompt, details=True, stream=True))
    assert [event.index for event in events] == list(range(1, len(events) + 1))
    for tokens in (client.text_generation(prompt, details=True).details.tokens, [x.token for x in events]):
        assert [token.id for token in tokens] == found.sequences[0, 1:].tolist()
        np.testing.assert_allclose([token.logprob for token in tokens], expected[0], atol=1e-3)


def test_openai_gives_transformers_text_counts_and_finish_reason(server, reference):
    client = openai_client(server)
    texts, ids, have_ended = zip(*(expectation(reference, prompt) for prompt in PROMPTS), strict=True)
    reasons = ["stop" if has_ended else "length" for has_ended in have_ended]
    reply = client.completions.create(model="any", prompt=list(PROMPTS))
    assert [(x.text, x.finish_reason) for x in reply.choices] == list(zip(texts, reasons, strict=True))
    assert reply.usage.prompt_tokens == reference.encode(PROMPTS).attention_mask.sum()
    assert reply.usage.completion_tokens == sum(map(len, ids))

    *chunks, last = client.completions.create(
        model="any", prompt=list(PROMPTS), stream=True, stream_options={"include_usage": True}
    )
    pieces = [chunk.choices[0] for chunk in chunks]
    assert tuple("".join(x.text for x in pieces if x.index == row) for row in range(len(PROMPTS))) == texts
    assert [x.finish_reason for x in pieces if x.finish_reason] == reasons
    assert (last.choices, last.usage) == ([], reply.usage)


def test_chat_joins_the_messages(server, reference):
    messages = [
        {"role": "system", "content": "translate English to German:"},
        {"role": "user", "content": [{"type": "text", "text": "The house is wonderful."}]},
    ]
    [text], _ = reference.generate(["translate English to German:\nThe house is wonderful."], 5)
    chat = openai_client(server).chat.completions
    assert (
        chat.create(model="t5", messages=messages, max_completion_tokens=5).choices[0].message.content == text
    )
    with chat.stream(model="t5", messages=messages, max_tokens=5, temperature=0, top_p=0.5) as stream:
        message = "".join(event.delta for event in stream if event.type == "content.delta")
    assert message == text
    chunks = tgi_client(server).chat_completion(messages, max_tokens=5, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text


def test_a_stop_sequence_is_kept_by_tgi_and_dropped_by_openai(server, long_case):
    prompt, text = long_case
    tgi, completions = tgi_client(server), openai_client(server).completions
    for stop in {text[start : start + 4] for start in range(0, len(text) - 4, 3)}:
        before = text[: text.index(stop)]
        reply = tgi.text_generation(prompt, stop=[stop], details=True)
        assert (reply.generated_text, reply.details.finish_reason) == (before + stop, "stop_sequence")
        assert "".join(tgi.text_generation(prompt, stop=[stop], stream=True)) == before + stop
        [choice] = completions.create(model="t5", prompt=prompt, stop=stop).choices
        assert (choice.text, choice.finish_reason) == (before, "stop")
        chunks = completions.create(model="t5", prompt=prompt, stop=stop, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == before
    almost = completions.create(model="t5", prompt=prompt, stop=f"{text[-3:]}§", stream=True)
    assert "".join(chunk.choices[0].text for chunk in almost) == text


def test_beams_stream_too(server, reference):
    [text], _ = reference.generate(PROMPTS[:1], num_beams=3)
    chunks = openai_client(server).completions.create(
        model="t5", prompt=PROMPTS[0], stream=True, extra_body={"num_beams": 3}
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == text


def test_samples_differ_and_can_be_had_again(server):
    tgi, completions = tgi_client(server), openai_client(server).completions
    drawn = tgi.text_generation(PROMPTS[0], temperature=3, details=True)
    assert tgi.text_generation(PROMPTS[0], temperature=3, seed=drawn.details.seed) == drawn.generated_text
    three = {"model": "t5", "prompt": PROMPTS[0], "temperature": 3, "seed": 2**40}
    texts = [choice.text for choice in completions.create(**three, n=3).choices]
    assert len(set(texts)) == 3
    best = tgi.text_generation(PROMPTS[0], temperature=3, seed=2**40, best_of=3, details=True)
    assert sorted(x.generated_text for x in (best, *best.details.best_of_sequences)) == sorted(texts)
    assert completions.create(**three, best_of=3).choices[0].text == best.generated_text
    if best.details.tokens:
        means = [
            np.mean([t.logprob for t in x.tokens]) for x in (best.details, *best.details.best_of_sequences)
        ]
        assert means == sorted(means, reverse=True)


def test_embeddings_are_the_mean_of_transformers_encoder(server, reference):
    states = [reference.model.encoder(**reference.encode([x])).last_hidden_state[0] for x in PROMPTS]
    expected = [state.mean(0).tolist() for state in states]
    client = openai_client(server)
    for form in ({}, {"encoding_format": "float"}):
        reply = client.embeddings.create(model="t5", input=list(PROMPTS), **form)
        np.testing.assert_allclose([row.embedding for row in reply.data], expected, atol=1e-4)
    with pytest.raises(openai.BadRequestError, match="dimensions must be"):
        client.embeddings.create(model="t5", input="a", dimensions=3)


def test_openais_logprobs_are_transformers(onnx_server, reference, long_case):
    prompt, text = long_case
    _, found = reference.generate([prompt])
    scores = reference.model.compute_transition_scores(found.sequences, found.scores, normalize_logits=True)
    expected = scores[0][found.sequences[0, 1:] > 2]
    client = openai_client(onnx_server)
    whole = client.completions.create(model="t5", prompt=prompt, logprobs=1).choices[0].logprobs
    np.testing.assert_allclose(whole.token_logprobs, expected, atol=1e-3)
    assert [
        text[start:][: len(x)] for start, x in zip(whole.text_offset, whole.tokens, strict=True)
    ] == whole.tokens
    assert whole.top_logprobs == [{x: y} for x, y in zip(whole.tokens, whole.token_logprobs, strict=True)]
    chunks = client.completions.create(model="t5", prompt=prompt, logprobs=0, stream=True)
    parts = [chunk.choices[0].logprobs for chunk in chunks if chunk.choices[0].logprobs]
    assert [offset for part in parts for offset in part.text_offset] == whole.text_offset
    chat = {"model": "t5", "messages": [{"role": "user", "content": prompt}], "logprobs": True}
    with client.chat.completions.stream(**chat) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for reply in (client.chat.completions.create(**chat), streamed):
        np.testing.assert_allclose(
            [x.logprob for x in reply.choices[0].logprobs.content], expected, atol=1e-3
        )
        assert "".join(x.token for x in reply.choices[0].logprobs.content) == text


@pytest.mark.parametrize("options", [{}, {"temperature": 3, "seed": 1}, {"num_beams": 3}], ids=str)
def test_the_likeliest_tokens_in_each_place_are_transformers(onnx_server, reference, long_case, options):
    prompt, _ = long_case
    body = {"inputs": prompt, "parameters": {"details": True, "top_n_tokens": 3, **options}}
    details = onnx_server.call("/generate", body)[1]["details"]
    written = torch.tensor([[token["id"] for token in details["tokens"]]])
    logits = reference.model(**reference.encode([prompt]), labels=written).logits[0].detach()
    expected = logits.log_softmax(-1).topk(3)
    assert [[x["id"] for x in top] for top in details["top_tokens"]] == expected.indices.tolist()
    found = [[x["logprob"] for x in top] for top in details["top_tokens"]]
    np.testing.assert_allclose(found, expected.values, atol=1e-3)

    chat = {"model": "t5", "messages": [{"role": "user", "content": prompt}], "extra_body": options}
    reply = openai_client(onnx_server).chat.completions.create(**chat, logprobs=True, top_logprobs=3)
    found = [[x.logprob for x in entry.top_logprobs] for entry in reply.choices[0].logprobs.content]
    np.testing.assert_allclose(found, expected.values[written[0] > 2], atol=1e-3)
    if not options:
        events = tgi_client(onnx_server).text_generation(prompt, stream=True, details=True, top_n_tokens=3)
        assert [[x.id for x in event.top_tokens] for event in events] == expected.indices.tolist()


def test_ids_and_confidence_are_transformers_and_no_loss_is_silent(server, reference, long_case):
    prompt, _ = long_case
    _, found = reference.generate([prompt])
    [scores] = reference.model.compute_transition_scores(found.sequences, found.scores, normalize_logits=True)
    ids, confidence = found.sequences[0, 1:].tolist(), pytest.approx(float(scores.mean().exp()), abs=1e-3)
    details = server.call("/generate", {"inputs": prompt, "parameters": {"details": True}})[1]["details"]
    assert ([token["id"] for token in details["tokens"]], details["confidence"]) == (ids, confidence)
    [row] = server.call("/predict", {"instances": [prompt], "parameters": {"n_best": 1}})[1]["predictions"]
    assert (row["output_ids"], row["confidence"]) == ([ids], [confidence])

    header, lossy = "X-Inputs-With-Unknown-Tokens", "a 日 fox 本"
    assert reference.tokenizer(lossy).input_ids.count(reference.tokenizer.unk_token_id) == 2
    for path, body, _ in with_options(lossy):
        assert server.raw(path, body)[0].headers[header] == "1", path
    assert header not in server.raw("/generate", {"inputs": "a fox"})[0].headers
    *_, last = server.events("/generate_stream", {"inputs": lossy, "parameters": {"details": True}})
    *_, ended, _ = server.events("/v1/completions", {"prompt": lossy, "stream": True})
    assert last["details"]["unknown_tokens"] == ended["choices"][0]["unknown_tokens"] == 2


def test_a_savedmodel_refuses_what_only_an_onnx_export_can_do(saved_model_server):
    with pytest.raises(openai.BadRequestError, match="logprobs need an ONNX export"):
        openai_client(saved_model_server).completions.create(model="t5", prompt="a", logprobs=0)
    with pytest.raises(ValidationError, match="grammar works only on ONNX"):
        tgi_client(saved_model_server).text_generation("a", grammar={"type": "regex", "value": "a"})


def test_tgis_truncate_keeps_the_end_of_the_input(server, reference):
    prompt = "question: Why does it rain? " * 30
    ids = reference.encode([prompt]).input_ids
    # There a word begins, so that the kept tokens are a text's own.
    count = next(
        n for n in range(12, 40) if reference.tokenizer.convert_ids_to_tokens(int(ids[0, -n]))[0] == "▁"
    )
    end = reference.tokenizer.decode(ids[0, -count:-1])
    assert reference.tokenizer(end).input_ids == ids[0, -count:].tolist()
    for text, was_cut in ((prompt, True), (end, False)):
        reply = tgi_client(server).text_generation(text, truncate=count, details=True)
        assert (reply.details.input_length, reply.details.truncated) == (count, was_cut)
        assert [reply.generated_text] == reference.generate([end])[0]


def test_tgis_info_and_tokens(onnx_server, reference):
    info = huggingface_hub.InferenceClient(
        onnx_server.url, token="none", provider="hf-inference"
    ).get_endpoint_info()
    assert (info["model_id"], info["max_input_tokens"], info["model_version"]) == ("t5", 128, 1)
    text = "The  house is wonderful."
    _, tokens = onnx_server.call("/tokenize", {"inputs": text})
    assert [token["id"] for token in tokens] == reference.tokenizer(text).input_ids
    assert [text[token["start"] : token["stop"]] for token in tokens] == [token["text"] for token in tokens]
    assert "".join(token["text"] for token in tokens) == text.replace(" ", "")


def test_tgis_own_client_and_its_instances_on_vertex_ai(server, reference):
    [text], _ = reference.generate(PROMPTS[:1], 20)
    client = text_generation.Client(server.url)
    assert client.generate(PROMPTS[0]).generated_text == text
    assert list(client.generate_stream(PROMPTS[0]))[-1].generated_text == text
    lengths = (2, 20)
    instances = [{"inputs": PROMPTS[0], "parameters": {"max_new_tokens": length}} for length in lengths]
    expected = [reference.generate(PROMPTS[:1], length)[0][0] for length in lengths]
    assert server.call("/predict", {"instances": instances}) == (200, {"predictions": expected})


def test_a_grammar_or_a_response_format_is_kept_to(onnx_server):
    tgi, chat = tgi_client(onnx_server), openai_client(onnx_server).chat.completions
    messages, schema = (
        [{"role": "user", "content": PROMPTS[0]}],
        {"type": "integer", "minimum": 1, "maximum": 5},
    )
    assert tgi.text_generation(PROMPTS[0], grammar={"type": "regex", "value": "house|fox"}) in (
        "house",
        "fox",
    )
    named = {"type": "json_schema", "json_schema": {"name": "grade", "schema": schema, "strict": True}}
    for text in (
        tgi.text_generation(PROMPTS[0], grammar={"type": "json", "value": schema}),
        tgi.chat_completion(messages, response_format=named).choices[0].message.content,
        chat.create(model="t5", messages=messages, response_format=named).choices[0].message.content,
    ):
        assert json.loads(text) in range(1, 6)
    with pytest.raises(openai.BadRequestError, match="'{'"):  # Like T5, the tiny model has no braces.
        chat.create(model="t5", messages=messages, response_format={"type": "json_object"})
    with pytest.raises(ValidationError, match="before its grammar was complete"):
        tgi.text_generation(PROMPTS[0], grammar={"type": "regex", "value": "(fox ){9}"}, max_new_tokens=2)


@pytest.mark.parametrize(
    "given",
    [
        {"watermark": True},
        {"truncate": 0},
        {"top_n_tokens": 21},
        {"grammar": {"type": "lark", "value": "a"}},
        {"best_of": 2},
        {"max_new_tokens": 0},
        {"stop": [""]},
    ],
    ids=str,
)
def test_tgi_names_what_it_cannot_honour(onnx_server, given):
    for stream in (False, True):
        with pytest.raises(ValidationError, match=next(iter(given))):
            tgi_client(onnx_server).text_generation("a", stream=stream, **given)


@pytest.mark.parametrize(
    "given",
    [
        {"logprobs": 21},
        {"presence_penalty": 0.5},
        {"logit_bias": {"5": 1}},
        {"suffix": "a"},
        {"max_tokens": 0},
        {"temperature": True},
        {"prompt": [1, 2]},
        {"n": 0},
        {"tools": [{"type": "function"}]},
        {"response_format": {"type": "xml"}},
        {"beams": 2},
    ],
    ids=str,
)
def test_openai_names_what_it_cannot_honour(onnx_server, given):
    with pytest.raises(openai.BadRequestError, match=next(iter(given))) as refusal:
        openai_client(onnx_server).completions.create(model="t5", prompt="a", extra_body=given)
    assert refusal.value.param == next(iter(given))


def test_the_models_name_is_listed_and_kept_to(start):
    client = openai_client(start(model_name="mine"))
    assert [model.id for model in client.models.list()] == [client.models.retrieve("mine").id] == ["mine"]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    neutral = {"frequency_penalty": 0, "logit_bias": {}, "stop": None, "user": "me", "top_p": 1}
    assert client.completions.create(model="mine", prompt="a", echo=True, **neutral).choices[0].text == "aa"
    with pytest.raises(openai.NotFoundError, match="'other' does not exist"):
        client.completions.create(model="other", prompt="a")
