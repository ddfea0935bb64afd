"""A checkpoint's chat template, which turns messages into the one text that the model reads."""

import contextlib
import dataclasses
import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence

from .cancellation import checkpoint
from .errors import OptionError
from .limits import MAX_TEXT_BYTES

_WORKER = os.path.join(os.path.dirname(__file__), "chat_worker.py")
_ZERO_WIDTH_SPACE = "\u200b"


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    source: str  # Jinja.
    tokens: tuple[tuple[str, str], ...] = ()  # Its variables, such as bos_token.
    marks: tuple[str, ...] = ()  # The added tokens that it writes, such as <end_of_turn>.
    # The texts of the tokens that the tokenizer puts around every input. None if spelling them changes ids.
    frame: tuple[str, str] | None = None

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        """What transformers' apply_chat_template() gives, with the start of the model's turn."""
        if (
            sum(len(key) + len(text) for message in messages for key, text in message.items())
            > MAX_TEXT_BYTES
        ):
            raise OptionError(f"the conversation has over {MAX_TEXT_BYTES} characters: send less of it")
        plain = [{key: self._as_text(text) for key, text in message.items()} for message in messages]
        variables = {**dict(self.tokens), "messages": plain, "add_generation_prompt": True}
        answer = _RENDERER.ask({"source": self.source, "variables": variables, "limit": 2 * MAX_TEXT_BYTES})
        if "error" in answer:
            raise OptionError(f"the model's chat template refuses them: {answer['error']}")
        return answer["text"]

    def unframed(self, text: str) -> str | None:
        """The input to which the tokenizer's own tokens add up to exactly this text, if there is one."""
        if self.frame is None or not (text.startswith(self.frame[0]) and text.endswith(self.frame[1])):
            return None
        return text.removeprefix(self.frame[0]).removesuffix(self.frame[1])

    def _as_text(self, text: str) -> str:
        """A message that spells a mark would otherwise end its own turn, or forge another."""
        if not self.marks:
            return text
        return re.sub(f"(?={'|'.join(map(re.escape, self.marks))}).", rf"\g<0>{_ZERO_WIDTH_SPACE}", text)


class _Renderer:
    """Jinja's sandbox bounds neither time nor memory, so one child process renders every template."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None

    def ask(self, question: Mapping[str, object]) -> dict[str, str]:
        with self._lock:
            checkpoint()  # The caller may have left while it waited.
            if self._child is None or self._child.poll() is not None:
                # It ends with its input. In a session of its own, it is not reached by a terminal's Ctrl-C.
                self._child = subprocess.Popen(
                    [sys.executable, "-P", "-S", _WORKER, *map(str, sys.path)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    start_new_session=True,
                )
            child = self._child
            assert child.stdin and child.stdout
            with contextlib.suppress(BrokenPipeError):
                child.stdin.write(json.dumps(question).encode() + b"\n")
                child.stdin.flush()
            if line := child.stdout.readline():
                return json.loads(line)
            child.communicate()
            if child.returncode > 0:
                raise RuntimeError(f"{sys.executable} could not render a chat template: see stderr")
            return {"error": "it takes too long"}


_RENDERER = _Renderer()
os.register_at_fork(after_in_child=_RENDERER.__init__)  # type: ignore[misc]
