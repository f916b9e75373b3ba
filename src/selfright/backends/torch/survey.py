"""Follows a recording's row counts, which a pass over no rows cannot tell apart by itself."""

from __future__ import annotations

from functools import partial
from typing import Any

from selfright.backends.torch.operations import Value
from selfright.backends.torch.step import Needs

_LIVE_VALUES = 8  # an estimate of how many of a layer's widest values are alive at once
_OVER_SEQUENCES = ("attention", "causal_conv", "gated_delta")
_EVERY_ROW = (False, 1)  # (selected, merged by)


class Survey:
    def __init__(self, needs: Needs) -> None:
        self._needs = needs
        self._rows: dict[Value, tuple[bool, int]] = {}
        self.activation_bytes = 0

    def watch(self, name: str, call: partial[Any]) -> Any:
        operands = [v for v in (*call.args, *call.keywords.values()) if isinstance(v, Value)]
        kinds = {self._rows[value] for value in operands}
        if not operands or name == "select_outputs" or name.endswith(_OVER_SEQUENCES):
            kinds.add(_EVERY_ROW)
        if len(kinds) > 1:
            raise ValueError(f"{name} cannot take these rows: some were selected or merged")
        try:
            result = call()
        except (RuntimeError, IndexError) as error:  # how PyTorch and NumPy report a wrong shape
            raise ValueError(f"{name}: {error}") from error

        selected, factor = kinds.pop()
        selected |= name == "select_outputs"
        if name == "merge_rows":
            factor *= result.width // operands[0].width
            self._needs.row_factors.add((selected, factor))
        values = result if isinstance(result, list) else [result]
        self._rows.update(dict.fromkeys(values, (selected, factor)))
        rows = (self._needs.max_outputs if selected else self._needs.max_rows) // factor
        size = 8 * rows * sum(value.width for value in values)
        self.activation_bytes = max(self.activation_bytes, _LIVE_VALUES * size)
        return result
