"""Divides a model's paged layers among page tables, so that each window can free its own pages.

All tables draw on one pool of equal pages. So each is given about as many bytes of layers as the
others: five windowed layers to each full one make six tables.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from math import ceil

from selfright.ops.recording import Call, Paged, Recording, Windows

_MOST_TABLES = 12  # each costs the scheduler time in every step
_COST_OF_A_TABLE = 0.01  # as a share of the cache


def choose_tables(recording: Recording, context: int) -> Windows:
    """The tables that take the least memory, for short sequences and the longest alike."""
    totals: dict[int | None, int] = defaultdict(int)
    layers = _layers(recording)
    for layer in layers:
        totals[layer.window if (layer.window or context) < context else None] += _size(layer)
    kinds = sorted(totals, key=lambda window: window or 0)
    choices: list[Windows] = [(None,)]
    for total in totals.values():
        for parts in range(1, _MOST_TABLES + 1):
            counts = {kind: ceil(totals[kind] * parts / total) for kind in kinds}
            if sum(counts.values()) <= max(_MOST_TABLES, len(kinds)):
                choices.append(tuple(kind for kind in kinds for _ in range(counts[kind])))

    def cost(windows: Windows) -> float:
        held = sum(1 + (window or context) / context for window in windows)
        return max(_spread(layers, windows)[1]) * held * (1 + _COST_OF_A_TABLE * len(windows))

    return min(choices, key=cost)


def assign_tables(recording: Recording, windows: Windows) -> None:
    """The recording may be one rank's share of the model that `windows` were chosen for."""
    layers = _layers(recording)
    tables, _ = _spread(layers, windows)
    for (layer, calls), table in zip(layers.items(), tables, strict=True):
        for call in calls:
            call.cache = replace(layer, table=table)
    recording.needs.windows = windows


def _layers(recording: Recording) -> dict[Paged, list[Call]]:
    layers = defaultdict(list)
    for call in recording.calls:
        if isinstance(call.cache, Paged):
            layers[call.cache].append(call)
    return layers


def _size(layer: Paged) -> int:
    return layer.heads * (layer.key_dim + layer.value_dim)


def _spread(layers: dict[Paged, list[Call]], windows: Windows) -> tuple[list[int], list[int]]:
    """Each layer's table, which is the emptiest of its kind, and each table's size."""
    tables, sizes = [], [0] * len(windows)
    for layer in layers:
        kind = layer.window if layer.window in windows else None
        fitting = (table for table, window in enumerate(windows) if window == kind)
        tables.append(min(fitting, key=sizes.__getitem__))
        sizes[tables[-1]] += _size(layer)
    return tables, sizes
