"""The soak's clients: good requests on every protocol, hang-ups and malformed requests."""

import asyncio
import collections
import dataclasses
import json
import random
import urllib.parse
from typing import Any

import aiohttp

# No other request uses these, so the log tells the hang-ups apart.
HANG_UP_ROUTES = ("/", "/predict")
TRANSLATE = "/translate"

_PREDICT = "/v1/models/t5:predict"
_MALFORMED = (
    (_PREDICT, b'{"instances": ["a",', 400),
    (_PREDICT, b'{"instances": ["a"], "parameters": {"beam_size": 0}}', 400),
    ("/generate", b'{"inputs": 7}', 422),
    ("/generate_stream", b"\xff\xfe\x00", 422),
    ("/v1/completions", b"[" * 5000, 400),
    ("/v1/chat/completions", b'{"messages": [{"role": "user", "content": "a"}], "top_logprobs": 5}', 400),
    ("/translate", b"source=en", 400),
    ("/generate", b'{"inputs": "a", "parameters": {"adapter_id": "nobody"}}', 404),
    ("/nowhere", b"{}", 404),
)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str  # NAME or NAME:ADAPTER.
    text: str
    answer: str
    input_tokens: int
    output_tokens: int
    translation: str


class Traffic:
    def __init__(
        self, session: aiohttp.ClientSession, url: str, cases: list[Case], prefix: str, has_several: bool
    ) -> None:
        self._has_several = has_several
        self._session, self._url, self._prefix = session, url, prefix
        self.cases = cases
        self.answered: list[Case] = []
        self.translated = 0
        self.abandoned: dict[str, Case] = {}  # By request id.
        self.refused: collections.Counter[int] = collections.Counter()
        self.faults: list[str] = []

    async def any_request(self, chooser: random.Random) -> None:
        case, kind = chooser.choice(self.cases), chooser.random()
        try:
            if kind < 0.1:
                await self._hang_up(case, chooser)
            elif kind < 0.2:
                route, body, status = chooser.choice(_MALFORMED)
                await self._malformed(self._path(case.name.partition(":")[0], route), body, status)
            else:
                whole = (
                    self.predict,
                    self._tgi,
                    self._completion,
                    self._task,
                    self._invocation,
                    self._document,
                )
                await chooser.choice((*whole, self._tgi_stream, self._chat_stream))(case)
        except (aiohttp.ClientError, OSError, LookupError) as error:
            self.faults.append(repr(error))

    async def predict(self, case: Case) -> None:
        reply = json.loads(await self._post(f"/v1/models/{case.name}:predict", {"instances": [case.text]}))
        self._compare(case, reply["predictions"][0]["outputs"])

    async def _tgi(self, case: Case) -> None:
        reply = json.loads(await self._post(self._path(case.name, "/generate"), {"inputs": case.text}))
        self._compare(case, reply["generated_text"])

    async def _tgi_stream(self, case: Case) -> None:
        events = _events(await self._post(self._path(case.name, "/generate_stream"), {"inputs": case.text}))
        self._compare(case, "".join(event["token"]["text"] for event in events))

    async def _completion(self, case: Case) -> None:
        reply = json.loads(await self._post("/v1/completions", {"model": case.name, "prompt": case.text}))
        self._compare(case, reply["choices"][0]["text"])

    async def _chat_stream(self, case: Case) -> None:
        body = {"model": case.name, "messages": [{"role": "user", "content": case.text}], "stream": True}
        events = _events(await self._post("/v1/chat/completions", body))
        self._compare(case, "".join(event["choices"][0]["delta"]["content"] for event in events))

    async def _task(self, case: Case) -> None:
        [reply] = json.loads(
            await self._post(self._path(case.name, "/pipeline/translation"), {"inputs": case.text})
        )
        self._compare(case, reply["translation_text"])

    async def _invocation(self, case: Case) -> None:
        reply = json.loads(
            await self._post(self._path(case.name, "/invocations"), {"instances": [case.text]})
        )
        self._compare(case, reply["predictions"][0]["outputs"])

    async def _document(self, case: Case) -> None:
        body = {"q": case.text.removeprefix(self._prefix), "prefix": self._prefix}
        translation = json.loads(await self._post(self._path(case.name, TRANSLATE), body))["translatedText"]
        self.translated += 1
        if translation != case.translation:
            self.faults.append(f"{translation!r} is not {case.translation!r}")

    async def _hang_up(self, case: Case, chooser: random.Random) -> None:
        """In mid-stream, or a moment after asking."""
        name, streams = f"gone-{len(self.abandoned)}", chooser.random() < 0.5
        self.abandoned[name] = case
        path = self._path(case.name, HANG_UP_ROUTES[0] if streams else HANG_UP_ROUTES[1])
        body = json.dumps({"inputs": case.text, "stream": True} if streams else {"instances": [case.text]})
        address = urllib.parse.urlsplit(self._url)
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        head = f"POST {path} HTTP/1.1\r\nHost: soak\r\nX-Request-Id: {name}\r\nContent-Length: {len(body)}"
        writer.write(f"{head}\r\n\r\n{body}".encode())
        await (reader.read(1) if streams else asyncio.sleep(chooser.uniform(0, 0.1)))
        writer.close()

    async def _malformed(self, path: str, body: bytes, status: int) -> None:
        self.refused[status] += 1
        async with self._session.post(self._url + path, data=body) as response:
            if response.status != status or not (await response.json())["error"]:
                self.faults.append(f"{body[:60]!r} got status {response.status}")

    def _path(self, name: str, route: str) -> str:
        return f"/models/{name}{route}" if self._has_several or ":" in name else route

    async def _post(self, path: str, body: dict[str, Any]) -> str:
        async with self._session.post(self._url + path, json=body, raise_for_status=True) as response:
            return await response.text()

    def _compare(self, case: Case, answer: str) -> None:
        self.answered.append(case)
        if answer != case.answer:
            self.faults.append(f"{answer!r} is not {case.answer!r}")


def _events(body: str) -> list[Any]:
    events = (event.removeprefix("data: ") for event in body.split("\n\n"))
    return [json.loads(event) for event in events if event not in ("", "[DONE]")]
