"""Models whose answers are a plain function of the input, behind the real translator."""

import random
import re
import string

from t5_export.runtime.decoding.options import Policy
from t5_export.runtime.documents import Translator

KNOWN = set(string.printable + "äöüé“”’«»—…。，你好我很") - set("{}<\\^`~")  # About what T5 lacks.


class Scripted:
    """Reads a word as a token, and like T5 drops the characters that it does not know."""

    def __init__(self, write=lambda text: text, longest=10_000, policy=None):
        self._write, self._longest = write, longest
        self.calls = []
        self.translator = Translator(self._answer, ("serving_default", "generate"), policy or Policy())

    @property
    def prompts(self):
        return [prompt for prompts, _ in self.calls for prompt in prompts]

    def __call__(self, text, *arguments, **options):
        return self.translator.translate([text], *arguments, **options)[0]

    def _answer(self, signature, prompts, options):
        read = [re.sub(r"\s", " ", "".join(x for x in text if x in KNOWN or x.isspace())) for text in prompts]
        if signature == "serving_default":
            return [{"inputs": text} for text in read]
        if options["max_decode_length"] == 1:
            return [{}]
        self.calls.append((prompts, options))
        return [self._row(text, self._write(text).split(" ")) for text in read]

    def _row(self, text, written):
        return {
            "outputs": [" ".join(written[: self._longest])],
            "input_tokens": len(text.split()),
            "output_tokens": len(written[: self._longest]),
            "truncated": False,
            "finished": len(written) <= self._longest,
        }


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
