"""For a T5X checkpoint: Flax, TensorStore and Orbax restore it, and transformers' T5 computes with it."""

from t5_export.models.text import Seq2SeqModel
from t5_export.system import packages
from t5_export.verification.oracles import numpy_oracle, transformers_oracle
from t5_export.verification.oracles.question import Answers, Question


def is_usable(model: Seq2SeqModel) -> bool:
    has_libraries = all(map(packages.version, ("flax", "orbax-checkpoint")))
    return model.source.t5x is not None and has_libraries and transformers_oracle.is_installed()


def answer(model: Seq2SeqModel, question: Question) -> Answers:
    from t5_export.verification.oracles import t5x_network

    assert model.source.t5x
    network = t5x_network.T5xInTransformers(model.source.t5x)
    name = (
        f"transformers {packages.version('transformers')}, on the weights as {network.restorer} restores them"
    )
    return Answers(name, numpy_oracle.rows_of(network, model, question))
