"""Families with a forward pass of their own, in a module that a worker can import."""

import numpy as np

from selfright.models.llama import Llama


def wave(ids, positions, width):
    """[tokens, width]: something that only the host can work out for each token."""
    return np.sin(np.outer(ids + 7 * positions, np.arange(width))).astype(np.float32) / 4


class Shortcuts(Llama):
    """Adds the embeddings and a wave before each layer, and the first layer's result at the end."""

    def __init__(self, source):
        super().__init__(source)
        self.token_inputs = {"wave": lambda step: wave(step.ids, step.positions, self.hidden)}

    def forward(self, ops):
        angles = {self.rope: ops.rope_angles(self.rope)}
        x = embedded = self.embed(ops)
        results = []
        for layer in self.layers:
            x = ops.add(ops.add(x, embedded), ops.input("wave", self.hidden))
            x = layer.feed_forward(ops, layer.mix(ops, x, angles))
            results.append(x)
        x = self.finish(ops, ops.select_outputs(ops.add(x, results[0])))
        return {"logits": self.logits(ops, x), "first_layer": results[0]}


class SkipsALayer(Llama):
    def forward(self, ops):
        return self.logits(ops, self.layers[1].feed_forward(ops, self.embed(ops)))
