"""Asks transformers itself, which reads the checkpoint's files with none of this package's readers."""

import dataclasses
import importlib.metadata
import os
from typing import Any

from t5_export.models.text import Seq2SeqModel
from t5_export.runtime.options import Options
from t5_export.runtime.tokenizer import EOS_ID, PAD_ID, UNK_ID, bytes_read
from t5_export.system import files, resources
from t5_export.verification.oracles import numpy_oracle
from t5_export.verification.oracles.question import Answer, Answers, Question

_BATCH_ROWS = 16
_WORKING_BYTES = 2**30


def is_usable(model: Seq2SeqModel) -> bool:
    """Version 5 tokenizes some texts differently, and one of its releases mis-scales untied logits."""
    source = model.source
    is_adapted = bool(source.weights) and os.path.exists(
        os.path.join(source.weights or "", "adapter_config.json")
    )
    return (
        source.kind == "huggingface"
        and not any(map(files.is_remote, source.files))
        and (4, 56) <= _version("transformers") < (5,)
        and _version("torch") >= (2, 6)
        and (not is_adapted or bool(_version("peft")))
        # Loading holds the file's weights beside their float32 copies.
        and 8 * model.parameter_count + _WORKING_BYTES <= resources.available_memory()
    )


def _version(package: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, importlib.metadata.version(package).split(".")[:2]))
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return ()


def answer(model: Seq2SeqModel, question: Question) -> Answers:
    try:
        import torch
        import transformers

        from t5_export.verification.oracles import transformers_loading

        network, tokenizer = transformers_loading.load(model)
    # This package reads more than transformers does, such as a config with gaps, and transformers
    # refuses those in many ways.
    except Exception as error:
        answers = numpy_oracle.answer(model, question)
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:160]
        return dataclasses.replace(answers, caveat=f"transformers cannot load it ({cause}). {answers.caveat}")
    policy = model.policy
    asker = _Asker(network, tokenizer, len(tokenizer), policy.max_input_length, policy.decode_length_limit)
    rows: list[Answer] = []
    with torch.no_grad():
        for start in range(0, len(question.prompts), _BATCH_ROWS):
            part = slice(start, start + _BATCH_ROWS)
            rows += asker.rows(question.prompts[part], question.targets[part], question.greedy_length)
        if question.options and hasattr(network, "lm_head") and policy.beam_scoring == "transformers":
            rows = [
                dataclasses.replace(row, searched_text=asker.search(row.input_ids, question.options))
                for row in rows
            ]
    return Answers(f"transformers {transformers.__version__}", rows)


@dataclasses.dataclass(frozen=True)
class _Asker:
    network: Any
    tokenizer: Any
    size: int  # len(tokenizer), which copies the vocabulary on every call.
    input_limit: int
    target_limit: int

    def rows(self, prompts: tuple[str, ...], targets: tuple[str, ...], greedy_length: int) -> list[Answer]:
        inputs, mask = self._encode(prompts, self.input_limit)
        encoded = self.network.get_encoder()(input_ids=inputs, attention_mask=mask)
        means = (encoded[0] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        fields: list[dict[str, Any]] = [
            {"input_ids": ids[kept].tolist(), "embedding": mean.numpy()}
            for ids, kept, mean in zip(inputs, mask, means, strict=True)
        ]
        if hasattr(self.network, "lm_head"):
            given = {"encoder_outputs": encoded, "attention_mask": mask}
            for extra in (self._forced(given, targets), self._greedy(given, greedy_length)):
                for row, more in zip(fields, extra, strict=False):
                    row |= more
        return [Answer(**row) for row in fields]

    def _encode(self, texts: tuple[str, ...], limit: int) -> tuple[Any, Any]:
        import torch

        kept = [text.encode(errors="replace")[: bytes_read(limit)].decode(errors="replace") for text in texts]
        rows = [self.tokenizer(text, verbose=False)["input_ids"] for text in kept]
        rows = [torch.tensor(ids[:-1][: limit - 1] + ids[-1:]) for ids in rows]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD_ID)
        return ids, torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]

    def _forced(self, given: dict[str, Any], targets: tuple[str, ...]) -> list[dict[str, Any]]:
        labels, mask = self._encode(targets, self.target_limit)
        logits = self.network(**given, labels=labels, use_cache=False).logits
        log_probs = logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]
        columns = {"target_ids": labels, "target_log_probs": log_probs, "target_top_ids": logits.argmax(-1)}
        return [
            {name: column[row][kept].tolist() for name, column in columns.items()}
            for row, kept in enumerate(mask)
        ]

    def _greedy(self, given: dict[str, Any], length: int) -> list[dict[str, Any]]:
        import torch

        if not length:
            return []
        result = self.network.generate(
            **given,
            use_cache=self.network.generation_config.use_cache,
            max_new_tokens=length,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.stack([step.log_softmax(-1).topk(2).values for step in result.logits], 1)
        rows = []
        for ids, top in zip(result.sequences[:, 1:].tolist(), best, strict=True):
            count = ids.index(EOS_ID) + 1 if EOS_ID in ids else len(ids)
            rows.append(
                {
                    "greedy_ids": ids[:count],
                    "greedy_text": self._text(ids[:count]),
                    "greedy_log_probs": top[:count, 0].tolist(),
                    "greedy_margins": (top[:count, 0] - top[:count, 1]).tolist(),
                }
            )
        return rows

    def search(self, input_ids: list[int], options: Options) -> str:
        import torch

        settings: dict[str, Any] = {}
        if options.beam_size > 1:
            stops = (False, True, "never")[options.early_stopping]
            settings = {"length_penalty": options.length_penalty, "early_stopping": stops}
        ids = self.network.generate(
            torch.tensor([input_ids]),
            attention_mask=torch.ones(1, len(input_ids), dtype=torch.long),
            use_cache=self.network.generation_config.use_cache,
            num_beams=options.beam_size,
            min_new_tokens=options.min_decode_length or None,
            max_new_tokens=options.max_decode_length,
            repetition_penalty=options.repetition_penalty,
            no_repeat_ngram_size=options.no_repeat_ngram_size,
            **settings,
        )
        return self._text(ids[0].tolist())

    def _text(self, ids: list[int]) -> str:
        kept = [i for i in ids if i not in (PAD_ID, EOS_ID, UNK_ID) and i < self.size]
        if not self.tokenizer.is_fast:  # Its decode() would put spaces around added tokens.
            return self.tokenizer.convert_tokens_to_string(self.tokenizer.convert_ids_to_tokens(kept))
        return self.tokenizer.decode(kept, clean_up_tokenization_spaces=False)
