"""A forward pass with windows, run over several page tables and over one."""

import numpy as np

from selfright.cache.keys import PageKeys
from selfright.cache.manager import Cache
from selfright.cache.tables import Tables
from selfright.ops import Attention
from selfright.ops.tables import assign_tables
from selfright.worker.execution.batch import BatchBuilder
from tests.backends.cpu.support import assert_same_bits, backend_for, normal

_WINDOW, _ROWS = 12, 19


def assert_tables_change_no_bit(isa, full_dim, length=90, **options):
    """Two sequences pass each other their pages. The windows' rows are half the full layer's,
    as in Gemma 4, and one layer reads another's keys."""

    def run(windows):
        def forward(ops):
            y, heads = ops.input("x", 32), 32 // full_dim
            y = ops.paged_attention(y, y, y, Attention(heads, heads, full_dim, 0.2))
            for readers in (1, 2, 1, 1):
                k, v = ops.split(y, [16, 16])
                for _ in range(readers):
                    y = ops.paged_attention(y, k, v, Attention(2, 1, 16, 0.25, _WINDOW))
            assign_tables(ops.recording, windows)
            return y

        backend, tables = backend_for(isa, **options), Tables(16, windows)
        program = backend.record(forward, 2 * _ROWS, 2 * _ROWS)
        backend.load()
        backend.allocate_cache(pages := 2 * tables.most_pages(length) + 8, 0)
        cache, keys, results = Cache(pages, 0, tables, False), PageKeys([], 16), []
        allocations = [cache.acquire(keys, cache.match(keys, 0), length) for _ in range(2)]
        for start in range(0, length, _ROWS):
            builder, rows = BatchBuilder({}), min(_ROWS, length - start)
            for allocation in allocations:
                assert cache.reserve(allocation, start + rows)
                builder.add(allocation, start, [0] * rows, start, rows)
            batch = builder.build()
            batch.inputs = {"x": normal(2 * rows, 32, seed=start)}
            program.run(batch)
            results.append(program.result().copy())
            for allocation in allocations:
                cache.commit(allocation, start + rows)
        return np.concatenate(results), backend.footprint().page_bytes, batch.pages

    apart, page_bytes, pages = run((None, _WINDOW, _WINDOW))
    together, whole_bytes, _ = run((None,))
    assert_same_bits(apart, together)
    assert (pages[2:, 0] == -1).all() and page_bytes < 0.4 * whole_bytes
