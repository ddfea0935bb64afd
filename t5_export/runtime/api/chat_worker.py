"""The process that renders chat templates. It answers each line of JSON with another."""

import contextlib
import datetime
import functools
import json
import re
import signal
import sys
from typing import Any, NoReturn

_SECONDS = 2  # Of the processor's time.
_MOST_BYTES = 2**29
# transformers' own tag marks the assistant's text for training, and writes nothing.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")


def environment() -> Any:
    """With transformers' settings and functions."""
    import jinja2.sandbox

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    found = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    found.filters["tojson"] = (
        lambda value, ensure_ascii=False, indent=None, separators=None, sort_keys=False: json.dumps(
            value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
        )
    )
    found.globals |= {"raise_exception": raise_exception, "tools": None, "documents": None}
    found.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return found


def plain_jinja(source: str) -> str:
    return _GENERATION_TAG.sub(r"\1with", source)


def main() -> None:
    import resource

    sys.path[:] = sys.argv[1:]
    compiled = functools.lru_cache(maxsize=64)(environment().from_string)
    with contextlib.suppress(ValueError):  # The limit is lower already, or the system has none.
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    for line in sys.stdin.buffer:
        question = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, _SECONDS)  # Its signal ends the process, even inside C.
        try:
            text = compiled(plain_jinja(question["source"])).render(question["variables"])
            answer = {"text": text} if len(text) <= question["limit"] else {"error": "it writes too much"}
        except Exception as error:  # A template can fail as any program can.
            answer = {"error": (str(error) or type(error).__name__)[:200]}
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
