"""Models whose answers are a plain function of the input, behind the real translator."""

import math
import random
import re
import string
from concurrent.futures import Future
from unittest import mock

from t5_export.runtime.api.calls import Kind, Output, Result
from t5_export.runtime.api.model import Model
from t5_export.runtime.api.options import Policy
from t5_export.runtime.api.signatures import standard_signatures
from t5_export.runtime.documents import Translator, checks

KNOWN = set(string.printable + "äöüé“”’«»—…。，你好我很") - set("{}<\\^`~")  # About what T5 lacks.


class Scripted(Model):
    """Reads a word as a token, and like T5 drops the characters that it does not know."""

    signatures, kinds, gives_tokens = standard_signatures(True, 1, 0), frozenset(Kind), True

    def __init__(self, write=lambda text: text, longest=10_000, policy=None, beams=None, confidence=None):
        """`beams` writes in a beam search. `confidence` is a function of what was written."""
        self._write, self._longest = write, longest
        self._beams, self._confidence = beams or write, confidence
        self.calls = []
        self.policy, self.translator = policy or Policy(), Translator(self)

    @property
    def prompts(self):
        return [prompt for prompts, _ in self.calls for prompt in prompts]

    def __call__(self, text, *arguments, **options):
        """The translation, with whatever the model writes taken for right."""
        with mock.patch.object(checks.Checker, "_fault", return_value=None):
            return self.translator.translate([text], *arguments, **options)[0]

    def checked(self, text, *arguments, **options):
        """The translation as users get it, and the reasons of its doubts."""
        [found] = self.translator.translate([text], *arguments, details=True, **options)
        return found["text"], [checks.Reason(doubt["reason"]).name for doubt in found["doubts"]]

    def submit(self, call):
        prompts = [row.text for row in call.rows]
        read = [re.sub(r"\s", " ", "".join(x for x in text if x in KNOWN or x.isspace())) for text in prompts]
        future = Future()
        if call.kind is Kind.TOKENIZE:
            future.set_result([Result(echo=text) for text in read])
        else:
            self.calls.append((prompts, call.rows[0].options))
            write = self._beams if call.rows[0].options.beam_size > 1 else self._write
            future.set_result([self._result(text, write(text).split(" "), call) for text in read])
        return future

    def close(self):
        pass

    def _result(self, text, written, call):
        output, is_wanted = " ".join(written[: self._longest]), call.log_probs and self._confidence
        return Result(
            [Output(output, log_probs=[math.log(self._confidence(output))] if is_wanted else ())],
            input_tokens=len(text.split()),
            output_tokens=len(written[: self._longest]),
            finished=len(written) <= self._longest,
        )


def hostile(text):
    """Shuffles, drops and repeats words, and writes markup of its own. The same for the same text."""
    chooser = random.Random(text)
    words = re.findall(r"\w+|\S", text.upper())
    noise = [
        "<i>",
        "*",
        "**",
        "_",
        "`",
        "[",
        "](x)",
        "(",
        "!",
        "&amp;",
        "#",
        "-",
        "1.",
        ">",
        "|",
        "\\",
        "\n\n",
        "~~",
        ":",
        *("img src=x onerror=alert(1)>", "/p>", "!--", "?", "script>", "amp;", "#60;", "<", "--", "=", '"'),
    ]
    for _ in range(chooser.randrange(4)):
        here, there = chooser.randrange(len(words)), chooser.randrange(len(words))
        match chooser.randrange(6):
            case 0:
                words[here], words[there] = words[there], words[here]
            case 1:
                words[here] = words[there]
            case _:
                words.insert(chooser.randrange(len(words) + 1), chooser.choice(noise))
    return "".join(word + chooser.choice(["", " ", " "]) for word in words)
