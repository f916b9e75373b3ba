"""A model, built and recorded on a back end. No weight has been read yet."""

from __future__ import annotations

from dataclasses import dataclass, replace

from selfright.backends import create_backend
from selfright.backends.interface import Backend, BackendOptions, Program
from selfright.config import EngineConfig
from selfright.models.interface import Model
from selfright.models.registry import build_model
from selfright.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class Recording:
    model: Model
    context: int  # that the model was built for: its rope factors may depend on it
    backend: Backend
    program: Program
    vision_program: Program | None


def record(
    checkpoint: Checkpoint,
    config: EngineConfig,
    options: BackendOptions,
    context: int,
    max_rows: int,
    max_outputs: int,
) -> Recording:
    model = build_model(checkpoint, config, context)
    backend = create_backend(config.backend, replace(options, fingerprint=checkpoint.fingerprint))
    program = backend.record(model.forward, max_rows, max_outputs)
    vision_program = None
    if tower := model.vision:
        vision_program = backend.record(tower.forward, tower.max_rows, tower.max_rows)
    return Recording(model, context, backend, program, vision_program)
