"""One step of `device_step.onnx`. A greedy row gets back its tokens, and any other row its logits."""

from collections.abc import Callable, Mapping

import numpy as np

from ..caches import Cache
from ..sessions import Session
from ..steps import Seat, Stepper, layout
from ..tasks import Ids, Picks, Rule, Scores, Task
from .binding import Buffer, Device, DeviceBinding, by_layer
from .caches import DeviceCache

_NOT_FORCED = -1


class _Logits(Scores):
    def __init__(self, logits: np.ndarray) -> None:
        self._logits = logits

    def logits(self) -> np.ndarray:
        return self._logits


class DeviceStepper(Stepper):
    def __init__(self, session: Callable[[bool], Session], device: Device, vocab_size: int) -> None:
        self._session, self._device, self._vocab_size = session, device, vocab_size
        self._device_binding: DeviceBinding | None = None
        self._bound_caches: tuple[list[Buffer], list[Buffer], int, int] | None = None

    def run(
        self,
        fed: Mapping[Task, list[Ids]],
        seats: Mapping[Task, Seat],
        memory: Cache,
        past: Cache,
        is_alone: bool,
    ) -> dict[Task, Scores]:
        assert isinstance(memory, DeviceCache) and isinstance(past, DeviceCache)
        inputs = layout(fed, seats)
        del inputs["new_counts"]  # The graph writes real tokens only, and so has no use for their count.
        inputs["ids"][:] = [token for rows in fed.values() for ids in rows for token in ids]
        for task, seat in seats.items():
            inputs["past_lengths"][seat.rows] = task.cached

        wanted: Ids = []
        rules: dict[int, Rule] = {}
        picked_parts, wanted_parts, first = {}, {}, 0
        for task, rows in fed.items():
            tokens = range(first, first := first + len(rows) * len(rows[0]))
            if its_rules := task.greedy_rules():
                rules.update(zip(tokens, its_rules, strict=True))
                picked_parts[task] = slice(tokens.start, tokens.stop)
            else:
                wanted_parts[task] = slice(len(wanted), len(wanted) + len(tokens))
                wanted += tokens
        inputs |= _rule_inputs(rules, first) | {"wanted_tokens": np.array(wanted, np.int32)}

        ids, log_probs = np.empty(first, np.int64), np.empty(first, np.float32)
        logits = np.empty((len(wanted), self._vocab_size), np.float32)
        binding = self._with_caches(is_alone, memory, past, len(fed), len(inputs["past_lengths"]))
        binding.run(inputs, {"picked_ids": ids, "picked_log_probs": log_probs, "wanted_logits": logits})
        scores: dict[Task, Scores] = {task: _Logits(logits[part]) for task, part in wanted_parts.items()}
        return scores | {task: Picks(ids[part], log_probs[part]) for task, part in picked_parts.items()}

    def _with_caches(
        self, is_alone: bool, memory: DeviceCache, past: DeviceCache, inputs: int, rows: int
    ) -> DeviceBinding:
        session, binding = self._session(is_alone), self._device_binding
        caches = (memory.on_device(), past.on_device(), inputs, rows)
        if binding is None or binding.session is not session or caches != self._bound_caches:
            binding = DeviceBinding(session, self._device)
            binding.read(by_layer("memory", memory.on_device()), inputs)
            binding.read(by_layer("past", past.on_device()), rows)
            binding.write(by_layer("present", past.on_device()), rows)
            self._device_binding, self._bound_caches = binding, caches
        return binding


def _rule_inputs(rules: Mapping[int, Rule], tokens: int) -> dict[str, np.ndarray]:
    forced = np.full(tokens, _NOT_FORCED, np.int32)
    for token, rule in rules.items():
        if rule.forced:
            forced[token] = min(rule.forced)  # As an argmax takes the first of equals.
    banned = [(token, banned_id) for token, rule in rules.items() for banned_id in set(rule.banned)]
    return {"forced_ids": forced, "banned": np.array(banned, np.int32).reshape(-1, 2)}
