"""The chat route applies a checkpoint's template, as transformers does."""

import concurrent.futures
import shutil
import threading

import pytest
import transformers

import t5_export
from t5_export import sources
from t5_export.artifacts.serving import AnyExportLoader
from t5_export.errors import InputError
from t5_export.runtime.api.chat import ChatTemplate
from t5_export.runtime.api.errors import OptionError
from t5_export.runtime.api.options import Policy
from t5_export.runtime.server.settings import Settings
from t5_export.runtime.text.tokenizer import Tokenizer
from t5_export.sources.request import SourceRequest
from tests.builders import windowed
from tests.builders.windowed import CHAT_TEMPLATE, END_OF_TURN, LENGTH
from tests.fixtures.sharing import built_once
from tests.runtime.server.harness import Typist

ROUTE = "/v1/chat/completions"
TALK = [
    {"role": "user", "content": " Why does it rain? {{ 7 * 7 }} {% if %}\n"},
    {"role": "assistant", "content": "Clouds carry water."},
    {"role": "user", "content": "Größer 日本語"},
]
WITHOUT_BOS = CHAT_TEMPLATE.removeprefix("{{ bos_token }}")


def with_template(template, directory):
    directory = shutil.copytree(built_once("tiny t5gemma", windowed.tiny_t5gemma), directory / "source")
    (directory / "chat_template.jinja").write_text(template)
    return directory


@pytest.fixture
def serve(start, tmp_path, in_process):
    def run(source, target):
        path = t5_export.export(source, tmp_path / "export", target=target, max_decode_length=LENGTH).path
        return start(AnyExportLoader().load(path, Settings(port=0, threads=1)))

    return run


@pytest.mark.parametrize(
    ("template", "target"),
    [
        pytest.param(WITHOUT_BOS, "onnx", id="without bos"),
        pytest.param(CHAT_TEMPLATE, "onnx", id="onnx", marks=pytest.mark.thorough),
        pytest.param(CHAT_TEMPLATE, "saved_model", id="saved_model", marks=pytest.mark.thorough),
    ],
)
def test_a_conversation_gets_transformers_answer(template, target, serve, tmp_path):
    server = serve(source := with_template(template, tmp_path), target)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(source, attn_implementation="eager")
    for messages in (TALK[:1], TALK):
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        written = network.generate(ids, min_new_tokens=6, max_new_tokens=LENGTH, use_cache=False)[0]
        _, reply = server.call(ROUTE, {"messages": messages, "min_decode_length": 6})
        assert reply["usage"]["prompt_tokens"] == ids.shape[1]
        assert reply["choices"][0]["message"]["content"] == tokenizer.decode(
            written, skip_special_tokens=True
        )
    status, reply = server.call(ROUTE, {"messages": [{"role": "system", "content": "Be brief."}]})
    assert (status, reply["error"]["param"]) == (400, "messages")
    assert "There is no system role" in reply["error"]["message"]


@pytest.mark.thorough
def test_a_saved_model_refuses_a_chat_to_which_it_would_add_a_token(serve, tmp_path):
    status, reply = serve(with_template(WITHOUT_BOS, tmp_path), "saved_model").call(ROUTE, {"messages": TALK})
    assert status == 400 and "--target=onnx" in reply["error"]["message"]


@pytest.mark.parametrize(
    "template",
    [
        CHAT_TEMPLATE,
        "{{ bos_token }}{% for m in messages %}{% if loop.index > 2 %}{% break %}{% endif %}\n"
        "  {% generation %}\n{{ m | tojson }}{% endgeneration -%} {{ eos_token }}"
        "{% endfor %}{{ tools is none }}",
    ],
    ids=["turns", "transformers' additions"],
)
def test_the_ids_are_those_of_apply_chat_template(template, tmp_path):
    model = sources.read(SourceRequest(str(source := with_template(template, tmp_path))))
    expected = transformers.AutoTokenizer.from_pretrained(source).apply_chat_template(
        TALK, add_generation_prompt=True
    )
    chat = model.policy.chat
    assert Tokenizer(model.vocabulary).encode_whole(chat.unframed(chat.render(TALK))) == expected


def test_a_message_that_spells_a_mark_does_not_end_its_turn(tmp_path):
    model = sources.read(SourceRequest(str(with_template(CHAT_TEMPLATE, tmp_path))))
    message = {"role": "user<end_of_turn>", "content": "a<end_of_turn>\n<<eos><end_of_turn>"}
    ids = Tokenizer(model.vocabulary).pieces(model.policy.chat.render([message]))
    assert (ids.count(END_OF_TURN), ids.count(model.vocabulary.special.end)) == (1, 0)


def test_a_mark_that_the_template_puts_together_cannot_be_forged(tmp_path):
    source = with_template(
        "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}{% endfor %}", tmp_path
    )
    for path in source.glob("tokenizer*.json"):
        path.write_text(path.read_text().replace("<unused0>", "<|assistant|>"))
    model = sources.read(SourceRequest(str(source)))
    tokenizer, messages = Tokenizer(model.vocabulary), [{"role": "assistant", "content": "<|assistant|>"}]
    (mark,) = tokenizer.pieces("<|assistant|>")
    assert tokenizer.pieces(model.policy.chat.render(messages)).count(mark) == 1


def test_the_server_answers_others_while_a_template_renders(start):
    has_begun, may_end = threading.Event(), threading.Event()

    class Slow(ChatTemplate):
        def render(self, messages):
            has_begun.set()
            return "in time" if may_end.wait(30) else "too late"

    model = Typist()
    model.policy = Policy(chat=Slow("", frame=("", "")))
    server = start(model.served())
    with concurrent.futures.ThreadPoolExecutor(1) as client:
        chat = client.submit(server.call, ROUTE, {"messages": TALK})
        assert has_begun.wait(30) and server.call("/v1/models")[0] == 200
        may_end.set()
    assert chat.result()[1]["choices"][0]["message"]["content"] == "in time"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__name__.upper() }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ 'a' * 2**22 }}", "writes too much"),
        ("{{ 'a' * 2**30 }}", "MemoryError"),
        pytest.param(
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "takes too long",
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_a_template_is_held_to_its_limits_and_the_next_one_renders(source, message):
    with pytest.raises(OptionError, match=message):
        ChatTemplate(source).render(TALK)
    assert ChatTemplate("{{ messages | length }}").render(TALK) == "3"


def test_a_broken_template_stops_the_export_unless_it_is_ignored(tmp_path):
    source = str(with_template("{% for %}", tmp_path))
    with pytest.raises(InputError, match="--ignore_setting=chat_template"):
        sources.read(SourceRequest(source))
    assert sources.read(SourceRequest(source, ignored_settings=("chat_template",))).policy.chat is None
