"""Which oracle a text model gets: its own library if that is installed, unless the user declines it."""

import dataclasses
from collections.abc import Callable

from t5_export.errors import ExportError, InputError
from t5_export.models.text import Seq2SeqModel, TextModel
from t5_export.system import resources
from t5_export.system.files import format_size
from t5_export.verification.oracles import (
    gin_settings,
    mesh_oracle,
    numpy_oracle,
    t5x_oracle,
    transformers_oracle,
)
from t5_export.verification.oracles.question import Answers, Question

_WEAKER_CHECK = "pass --oracle=numpy for a weaker check that cannot see a misread checkpoint"


@dataclasses.dataclass(frozen=True)
class Oracle:
    answer: Callable[..., Answers]
    memory: int  # The most bytes that it takes.
    library: str = ""  # The source's own, where the NumPy pass could take its place.
    excuse: str = ""  # Why it is not the source's own library.

    def consult(self, model: TextModel, question: Question) -> Answers:
        """Runs in a worker."""
        try:
            answers = self.answer(model, question)
        except ExportError:
            raise
        except Exception as error:  # Each library refuses a checkpoint in many ways of its own.
            if not self.library:
                raise
            raise self.failure(f"{type(error).__name__}: {' '.join(str(error).split()):.400}") from error
        if isinstance(model, Seq2SeqModel):
            answers = numpy_oracle.completed(answers, model, question)
        caveat = f"{answers.caveat} {self.excuse}".strip()
        return dataclasses.replace(
            answers, caveat=caveat, settings=answers.settings or gin_settings.expected(model)
        )

    def failure(self, cause: str) -> InputError:
        return InputError(
            f"{self.library} failed on this checkpoint, so the export cannot be checked ({cause}).\n"
            f"Mend that, or {_WEAKER_CHECK}."
        )


def mesh(model: TextModel) -> Oracle:
    return Oracle(mesh_oracle.answer, mesh_oracle.memory_needed(model))


def choose(model: Seq2SeqModel, wanted: str) -> Oracle:
    # transformers holds a file's weights beside their float32 copies, and the NumPy pass takes less.
    memory = 8 * model.parameter_count + 2**30
    if wanted == "numpy":
        return Oracle(numpy_oracle.answer, memory, excuse="It was chosen with --oracle=numpy.")
    if model.mesh:
        oracle = dataclasses.replace(mesh(model), library="Mesh-TF")
    elif transformers_oracle.is_usable(model):
        oracle = Oracle(transformers_oracle.answer, memory, "transformers")
    elif t5x_oracle.is_usable(model):
        oracle = Oracle(t5x_oracle.answer, memory, "Flax, Orbax or transformers")
    else:
        also = ", flax and orbax-checkpoint" if model.source.t5x else " (and peft, for an adapter)"
        excuse = f"With the `torch` extra{also}, transformers would be the oracle."
        return Oracle(numpy_oracle.answer, memory, excuse=excuse)
    if not model.mesh and (outdated := transformers_oracle.outdated(model)):
        raise InputError(f"verification needs {outdated}.\nUpgrade it, or {_WEAKER_CHECK}.")
    if oracle.memory > (free := resources.available_memory()):
        raise InputError(
            f"checking the export against {'Mesh-TF' if model.mesh else 'transformers'} needs "
            f"{format_size(oracle.memory)} of memory, and {format_size(free)} is available.\n"
            f"Close other programs, use a larger machine, or {_WEAKER_CHECK}."
        )
    return oracle
