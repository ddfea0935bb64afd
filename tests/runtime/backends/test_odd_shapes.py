"""Random models of awkward sizes, with every switch, precision and kind of adapter update.

They need no export, so the sanitizers reach the shortlist and the adapters through them.
"""

import contextlib
import random
from types import SimpleNamespace

import numpy as np
import pytest

from t5_export.models import fusion
from t5_export.runtime.backends.compiled import CompiledBackend
from t5_export.runtime.description.architecture import (
    Architecture,
    AttentionSpec,
    Buckets,
    Role,
    Rotary,
    StackSpec,
)
from t5_export.runtime.description.weights import ADAPTED, INT4_BLOCK, OWNERS
from tests.runtime.backends.calls import Caller, Row, ints, packed

ADAPTERS = 3


def random_stack(pick, width, is_encoder, norm_first):
    kv_heads, rotary = pick([1, 2, 3]), pick([None, Rotary()])
    d_kv = pick([2, 24, 70, 256] if rotary else [1, 17, 32, 255])
    heads = kv_heads * pick([1, 2, 5] if d_kv < 64 else [1])
    buckets = None if rotary else Buckets(max_distance=pick([1, 5, 128]), per_layer=pick([False, True]))
    block = pick([None, 1, 3, 5000]) if is_encoder and buckets and norm_first else None

    def layer():
        window = pick([(0, 0), (3, 1), (17, 40), (260, 260) if block else None])
        head_norms, merged = not block and pick([False, True]), not is_encoder and pick([False, True])
        return AttentionSpec(
            heads, kv_heads, d_kv, buckets, rotary, window, pick([None, 5.0]), head_norms, block, merged
        )

    return StackSpec(width, pick([1, 31, 200, 1100]), (layer(), layer()))


def random_architecture(pick, has_shortlist):
    width = pick([128, 130, 191] if has_shortlist else [1, 7, 33, 65])
    source_size, norm_first = pick([None, 91]), pick([False, True, True])
    return Architecture(
        pick([8192, 8201] if has_shortlist else [5, 64, 275]),
        random_stack(pick, pick([5, 70]) if source_size else width, True, norm_first),
        random_stack(pick, width, False, norm_first),
        pick(["relu", "relu", "gelu"]),
        logit_scale=1.0,
        logit_cap=pick([None, 8.0]),
        norm=pick(["rms", "layer"]),
        norm_first=norm_first,
        source_vocab_size=source_size,
        **{name: pick([False, True]) for name in ("gated", "tied", "output_norms", "biases")},
    )


class RandomWeights(dict):
    """As description/weights.py lays them out."""

    def __init__(self, architecture, bits, seed):
        self.random, self.bits = np.random.default_rng(seed), bits
        for name, parts in fusion.fused_tensors(architecture).items():
            shapes = list(map(architecture.stored_shape, parts.values()))
            shape = (*shapes[0][:-1], sum(own[-1] for own in shapes))
            role = next(iter(parts.values())).role
            {Role.MATRIX: self.add_matrix, Role.TOKEN_TABLE: self.add_table}.get(role, self.add_small)(
                name, *shape
            )
        self.add_updates(architecture.head_name, architecture.decoder.d_model, 0, architecture.vocab_size)

    def floats(self, deviation, *shape, mean=0):
        values = (mean + deviation * self.random.standard_normal(shape)).astype(np.float32)
        return (values.view(np.uint32) & 0xFFFF0000).view(np.float32) if self.bits == 16 else values

    def add_small(self, name, *shape):
        self[name], copy = self.floats(0.2, 2, *shape, mean=0.6 * name.endswith("norm"))
        self[name + OWNERS], self[name + ADAPTED] = ints([[2]]), copy.ravel()

    def add_table(self, name, tokens, width):
        if self.bits > 8:
            self[name] = self.floats(0.4, tokens, width)
        else:
            self[f"{name}.int8"] = self.random.integers(-64, 65, (tokens, width), np.int8)
            self[f"{name}.scales"] = self.floats(1e-5, tokens, mean=1e-4)

    def add_matrix(self, name, rows, columns):
        size, blocks = 0.5 * rows**-0.5, -(-rows // INT4_BLOCK)
        if self.bits > 8:
            self[name] = self.floats(size, rows, columns)
        elif self.bits == 8:
            self[f"{name}.int8"] = self.random.integers(-64, 65, (rows, columns), np.int8)
            self[f"{name}.scales"] = self.floats(size / 5000, columns)
        else:
            self[f"{name}.int4"] = self.random.integers(256, size=(columns, blocks * 16), dtype=np.uint8)
            self[f"{name}.scales"] = self.floats(size / 5, columns * blocks)
        first = int(self.random.integers(columns))
        self.add_updates(name, rows, first, columns - first)

    def add_updates(self, name, rows, first, columns):
        if self.random.random() < 0.5:
            return
        owners, values = [], []
        for adapter, is_affine in ((1, False), (ADAPTERS, True)):
            rank = self.random.choice([0, 1, 8, 11])
            owners.append([adapter, first, columns, rank, is_affine])
            values += [self.floats(rows**-0.5, rank * rows), self.floats(0.1, rank * columns)]
            values += [self.floats(0.3, columns, mean=1), self.floats(0.1, columns)] * is_affine
        self[name + OWNERS], self[name + ADAPTED] = ints(owners), np.concatenate(values)


@pytest.mark.parametrize(
    "seed", [*range(16), *(pytest.param(x, marks=pytest.mark.thorough) for x in range(16, 200))]
)
def test_a_compiled_row_is_the_same_in_any_batch_and_by_any_shortcut(seed):
    chance = random.Random(seed)
    architecture = random_architecture(chance.choice, has_shortlist=seed // 4 % 2)
    arrays = RandomWeights(architecture, (32, 16, 8, 4)[seed % 4], seed)
    description = SimpleNamespace(
        architecture=architecture,
        draft=None,
        policy=SimpleNamespace(adapters=range(ADAPTERS)),
        weights=SimpleNamespace(opened=lambda: contextlib.nullcontext(SimpleNamespace(arrays=arrays))),
    )
    backend = CompiledBackend(description, chance.choice([1, 3]), 2**16)
    caller, ids = Caller(backend, architecture, is_slow=False), range(min(architecture.vocab_size, 91))
    inputs = [chance.choices(ids, k=length) for length in (1, 2, 3, 5, 1, 2, 15, 17, chance.choice([33, 97]))]
    adapters = ints(number % (ADAPTERS + 1) for number in chance.sample(range(9), 9))
    rows = list(map(Row, backend.encode(*packed(inputs), adapters)))
    scored, greedy = caller.write(rows, 4), caller.write([row.but(scored=0) for row in rows], 4)
    assert [own for own, _ in greedy] == [own for own, _ in scored]
    for number in (0, 7, 8):
        (handle,) = backend.encode(*packed([inputs[number]]), adapters[[number]])
        written, scores = scored[number]
        assert caller.write([Row(handle, scored=0)], 4)[0][0] == written and np.isfinite(scores).all()
        np.testing.assert_array_equal(caller.force([handle], [written]).log_probs, scores)
        ((ranked, exact),) = caller.advance([Row(handle, candidates=architecture.vocab_size)])
        assert ranked[0] == written[0] and abs(np.logaddexp.reduce(exact, dtype=float)) < 0.01
