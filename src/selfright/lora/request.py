"""Names the adapter that a request runs with."""

from __future__ import annotations

import os
from dataclasses import dataclass

from selfright.protocol import checks


@dataclass(frozen=True)
class LoRARequest:
    """An adapter is known by its name and path: the number is only vLLM's, and need not differ."""

    lora_name: str
    lora_int_id: int = 1
    lora_path: str = ""  # a PEFT folder, or a hub name

    def __post_init__(self) -> None:
        if isinstance(self.lora_path, os.PathLike):
            object.__setattr__(self, "lora_path", os.fspath(self.lora_path))
        for name in ("lora_name", "lora_path"):
            if not isinstance(text := getattr(self, name), str) or not text:
                raise checks.invalid(name, "a string that is not empty", text)
        checks.integer("lora_int_id", self.lora_int_id, 1)
