"""The task behind `embed`."""

from collections.abc import Callable

import numpy as np

from .tasks import Ids, Kind, NotANumber, Task


class Embedding(Task):
    kind = Kind.EMBEDDING

    def __init__(self, input_ids: Ids, pool: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__(input_ids)
        self._pool = pool
        self.vector = np.zeros(0, np.float32)

    def begin(self, states: np.ndarray) -> None:
        self.vector, self.is_done = self._pool(states), True
        if not np.isfinite(self.vector).all():
            raise NotANumber
