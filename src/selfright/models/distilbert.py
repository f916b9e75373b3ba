"""DistilBERT: BERT under other names, with no token types."""

from __future__ import annotations

from typing import ClassVar

from selfright.models.bert import Bert, Names
from selfright.models.source import Scope


class DistilBert(Bert):
    architectures = ("DistilBertModel", "DistilBertForMaskedLM")
    model_types = ("distilbert",)
    inert_settings = ("sinusoidal_pos_embds",)  # the table is stored either way
    body_names = ("", "distilbert")
    names = Names(
        layers="transformer.layer",
        query="attention.q_lin",
        key="attention.k_lin",
        value="attention.v_lin",
        output="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
    )
    spellings: ClassVar = {
        "hidden_size": "dim",
        "intermediate_size": "hidden_dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
        "hidden_act": "activation",
    }
    usual_types = 0

    def classifier_parts(self) -> tuple[Scope, str, Scope]:
        return self.source.root / "pre_classifier", "ReLU", self.source.root / "classifier"
