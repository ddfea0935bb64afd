"""Puts a question to a model in transformers.

`generate()` runs on the checkpoint's own generation config. It is told only what the user chose or
overruled, so that a setting which the reader dropped shows as a difference.
"""

import ast
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from t5_export.models import decoding
from t5_export.models.text import Seq2SeqModel
from t5_export.reference.transformer import NumpyTransformer
from t5_export.runtime.api.languages import UNTAGGED
from t5_export.runtime.api.limits import MAX_LENGTH
from t5_export.runtime.api.options import CUTS, ONNX_ONLY, TABLE
from t5_export.runtime.text.tokenizer import bytes_read
from t5_export.verification.oracles import transformers_loading, transformers_text, transformers_tokenizer
from t5_export.verification.oracles.question import Answer, Answers, OraclePrompt, Question, worth_searching

_BATCH_ROWS = 32
_MOST_PADDING = 200  # Characters.
_DEFAULT_MAX_LENGTH = 20
_PLAIN = {
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
}
_PENALTIES = ("repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size")
_SAMPLING = {"temperature": 1} | {name: TABLE[name].default for name in CUTS} | {"top_k": 50}

Fields = dict[str, Any]


def _batches(prompts: Sequence[OraclePrompt], most_rows: int) -> list[list[int]]:
    """The prompts' places: like lengths together, since a batch is padded, and one pair of languages."""
    batches: list[list[int]] = []
    order = [(prompt.source_language, prompt.target_language, -len(prompt.prefixed)) for prompt in prompts]
    for place in sorted(range(len(prompts)), key=order.__getitem__):
        first = order[batches[-1][0]] if batches and len(batches[-1]) < most_rows else None
        if first and first[:2] == order[place][:2] and order[place][2] - first[2] <= _MOST_PADDING:
            batches[-1].append(place)
        else:
            batches.append([place])
    return batches


class _Starting(transformers.LogitsProcessor):
    """Forces the start of an output, as transformers forces a first token: at no cost to its score."""

    def __init__(self, ids: Sequence[int]) -> None:
        self._ids = ids

    def __call__(self, written: Any, scores: Any) -> Any:
        if (step := written.shape[1] - 1) < len(self._ids):
            scores = torch.full_like(scores, -torch.inf)
            scores[:, self._ids[step]] = 0
        return scores


class _Banning(transformers.LogitsProcessor):
    """Beside the checkpoint's own suppress_tokens, which transformers' processor for those would replace."""

    def __init__(self, ids: Sequence[int]) -> None:
        self._ids = torch.tensor(ids, dtype=torch.long)

    def __call__(self, written: Any, scores: Any) -> Any:
        return scores.index_fill(1, self._ids, -torch.inf)


class TransformersAsker:
    def __init__(self, model: Seq2SeqModel) -> None:
        self._model, self._policy, source = model, model.policy, model.source
        self._generates = model.architecture.decoder_layers > 0
        self.network = transformers_loading.load(source, self._generates, model.declined_settings)
        self._tokenizer = transformers_tokenizer.load(source, model.declined_settings)
        self._tokenizer.padding_side = "right"  # Each prompt is to be answered as if it were alone.
        self._cleans_up = model.chosen.clean_up_spaces
        if self._cleans_up is None:
            location = transformers_tokenizer.location_of(source)
            saved = transformers_loading.read_json(location, "tokenizer_config.json")
            self._cleans_up = transformers_text.asks_for_clean_up(self._tokenizer, saved)
        self._languages: Fields = {}
        self._pooling = NumpyTransformer(model.architecture, lambda name: model.tensors[name].read())
        self._is_untagged = False
        if self._generates:
            self._settle()
            transformers_tokenizer.name_openings_and_stops(self._tokenizer, self.network)
        self._text = transformers_text.decoder(self._tokenizer, self._cleans_up)

    def _settle(self) -> None:
        """Version 4 settles which file its settings come from when it is first asked."""
        network, blank = self.network, transformers.GenerationConfig()
        network._prepare_generation_config(None)
        own = network.generation_config
        own._from_model_config = False
        own.cache_implementation = None  # Gemma's "hybrid" has room for only a window of the input.
        for name in filter(blank.to_dict().__contains__, self._model.declined_settings):
            setattr(own, name, getattr(blank, name))
        if (pairs := self._model.chosen.sequence_bias) is not None:
            own.sequence_bias = {tuple(ids): float(bias) for ids, bias in pairs} or None
        elif isinstance(own.sequence_bias, dict):  # Saving turned its keys into text, which it cannot load.
            own.sequence_bias = {ast.literal_eval(str(ids)): x for ids, x in own.sequence_bias.items()}

    def _own(self, setting: str, default: Any = None) -> Any:
        value = getattr(self.network.generation_config, setting, None)
        return default if value is None else value

    @torch.no_grad()
    def answers(self, question: Question) -> Answers:
        by_place: dict[int, Answer] = {}
        for places in _batches(question.prompts, _BATCH_ROWS):
            prompts = [question.prompts[place] for place in places]
            by_place |= zip(places, self._rows(prompts, question.greedy_length), strict=True)
        rows = [by_place[place] for place in sorted(by_place)]
        if self._should_search(question):
            places = worth_searching(rows, question, self._model)
            for place, text in zip(places, self._search([question.prompts[i] for i in places]), strict=True):
                rows[place] = dataclasses.replace(rows[place], searched_text=text)
        texts = [text for prompt in question.prompts for text in (prompt.prefixed, prompt.target)]
        other = self._other_tokenizer if question.compares_tokenizers else lambda: None
        caveat, quotation = transformers_text.disagreement(self._tokenizer, other, texts)
        settings = {**self._sampling(), **self._search_settings(), **self._token_rules()}
        return Answers(f"transformers {transformers.__version__}", rows, caveat, settings, quotation)

    def _sampling(self) -> dict[str, float]:
        """The checkpoint's own, unless the user chose how to decode."""
        chosen = self._model.chosen
        if not self._generates or any(
            getattr(chosen, name) is not None for name in (*_SAMPLING, "beam_size")
        ):
            return {}
        if not self._own("do_sample"):
            return {"temperature": 0}
        return {name: self._own(name, default) for name, default in _SAMPLING.items()}

    def _search_settings(self) -> dict[str, float]:
        """The checkpoint's own, less those that the user chose or may have overruled by another choice."""
        if not self._generates or self._policy.choices:
            return {}
        chosen, defaults, own = decoding.given(self._model.chosen).keys(), self._policy.defaults, self._own
        settings = {name: own(name, _PLAIN[name]) for name in _PENALTIES}
        if not chosen & {*_SAMPLING, "beam_size"}:
            settings["beam_size"] = own("num_beams", 1)
        if defaults.beam_size > 1 and "beam_scoring" not in chosen:
            stops = own("early_stopping", False)
            settings["length_penalty"] = own("length_penalty", 1)
            settings["early_stopping"] = 2 if stops == "never" else int(stops)
        if not chosen & {"max_decode_length", "decode_length_limit"}:
            shortest = own("min_new_tokens", max(own("min_length", 0) - 1, 0))
            settings["min_decode_length"] = min(shortest, defaults.max_decode_length)
            if longest := self._saved_length():
                settings["max_decode_length"] = min(longest, self._policy.decode_length_limit)
        return {name: value for name, value in settings.items() if name not in chosen}

    def _token_rules(self) -> Fields:
        """A few texts may never meet a ban or a bias, so these are compared as they stand."""
        if not self._generates or self._policy.choices:
            return {}
        size = self._model.architecture.vocab_size

        def ids(setting: str) -> frozenset[int]:
            return frozenset(x for x in torch.tensor(self._own(setting, [])).flatten().tolist() if x < size)

        stops, biases = ids("eos_token_id"), self._own("sequence_bias", {})
        pairs = biases.items() if isinstance(biases, dict) else biases
        # transformers never lets bad_words_ids ban an end token.
        words = {*map(tuple, self._own("bad_words_ids", []))} - {(), *((token,) for token in stops)}
        return {
            "banned": frozenset(words | {(token,) for token in ids("suppress_tokens")}),
            "banned_first": ids("begin_suppress_tokens"),
            "forced_last": ids("forced_eos_token_id"),
            "sequence_bias": frozenset({tuple(sequence): bias for sequence, bias in pairs}.items()),
            "renormalizes": bool(self._own("renormalize_logits")),
        } | ({"stops": stops} if stops else {})

    def _other_tokenizer(self) -> Any:
        return transformers_tokenizer.as_saved(self._model.source, is_slow=self._tokenizer.is_fast)

    def _inputs(self, prompts: Sequence[OraclePrompt]) -> Fields:
        """Also turns the tokenizer to their languages."""
        if self._policy.languages.has_tokens:
            languages = prompts[0].source_language, prompts[0].target_language
            self._languages = transformers_tokenizer.with_languages(self._tokenizer, self.network, *languages)
            self._is_untagged = languages[1] == UNTAGGED
            is_default = languages[1] == self._policy.defaults.target_language
            if (
                is_default
                and not self._model.chosen.target_language
                and self._own("forced_bos_token_id") is not None
            ):
                self._languages.pop("forced_bos_token_id", None)  # Unasked, generate() goes by its own.
            self._text = transformers_text.decoder(self._tokenizer, bool(self._cleans_up))
        return self._encode([prompt.prefixed for prompt in prompts], self._cut())

    def _cut(self) -> int | None:
        """The length at which the user, or else sentence-transformers, cuts an input."""
        chosen = self._model.chosen
        length = chosen.max_input_length or self._sentence_length()
        if not (length if chosen.truncate is None else chosen.truncate):
            return None
        return length or self._positions(self._policy.max_input_length)

    def _sentence_length(self) -> int | None:
        source = self._model.source
        for directory in filter(None, (source.weights, source.directory)):
            if os.path.exists(os.path.join(directory, "modules.json")):
                saved = transformers_loading.read_json(directory, "sentence_bert_config.json")
                length = saved.get("max_seq_length") or self._tokenizer.model_max_length
                return length if length <= MAX_LENGTH else None
        return None

    def _rows(self, prompts: Sequence[OraclePrompt], greedy_length: int) -> list[Answer]:
        inputs, targets = self._inputs(prompts), [prompt.target for prompt in prompts]
        encoded, mask = self.network.get_encoder()(**inputs), inputs["attention_mask"]
        fields: list[Fields] = [
            {"input_ids": ids[kept].tolist(), "embedding": self._pooling.pool(states[kept].numpy())}
            for ids, kept, states in zip(inputs["input_ids"], mask.bool(), encoded[0], strict=True)
        ]
        if self._generates:
            given = {"encoder_outputs": encoded, "attention_mask": mask}
            for extra in (self._forced(given, targets), self._greedy(given, greedy_length)):
                for row, more in zip(fields, extra, strict=False):
                    row |= more
        return [Answer(**row) for row in fields]

    def _encode(self, texts: Sequence[str], limit: int | None = None, side: str = "text") -> Fields:
        tokenizer = self._tokenizer
        if limit:  # An export that cuts also bounds the bytes that it reads.
            cuts_start = tokenizer.truncation_side == "left"
            part = slice(-bytes_read(limit), None) if cuts_start else slice(bytes_read(limit))
            texts = [text.encode(errors="replace")[part].decode(errors="replace") for text in texts]
        rows = tokenizer(**{side: list(texts)}, truncation=bool(limit), max_length=limit)["input_ids"]
        if side == "text_target" and self._is_untagged:  # The tokenizer cannot frame a text with no language.
            rows = [row[1:] if tokenizer.prefix_tokens else row[:-1] for row in rows]
        ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
        # bart-large-cnn has no row for its tokenizer's <mask>, on which transformers fails.
        if tokenizer.mask_token_id == len(self.network.get_input_embeddings().weight):
            ids[ids == tokenizer.mask_token_id] = tokenizer.unk_token_id
        mask = torch.arange(ids.shape[1]) < torch.tensor(list(map(len, rows)))[:, None]
        return {"input_ids": ids, "attention_mask": mask.long()}

    def _forced(self, given: Fields, targets: Sequence[str]) -> list[Fields]:
        encoded = self._encode(targets, side="text_target")
        labels, is_real = encoded["input_ids"], encoded["attention_mask"].bool()
        # A score is of what generate() would write. mBART alone would start from its last label instead.
        own = self._own("decoder_start_token_id", self._own("bos_token_id"))
        start = self._languages.get("decoder_start_token_id", own)
        fed = torch.nn.functional.pad(labels[:, :-1], (1, 0), value=start)
        logits = self.network(**given, decoder_input_ids=fed, use_cache=False).logits
        log_probs = logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]
        columns = {"target_ids": labels, "target_log_probs": log_probs, "target_top_ids": logits.argmax(-1)}
        return [
            {name: column[row][kept].tolist() for name, column in columns.items()}
            for row, kept in enumerate(is_real)
        ]

    def _generate(self, inputs: Fields, **settings: Any) -> Any:
        return self.network.generate(
            **inputs,
            **self._languages,
            **settings,
            do_sample=False,
            num_return_sequences=1,
            return_dict_in_generate=True,
            use_cache=self._has_sound_cache(inputs["attention_mask"].shape[1]),
        )

    def _has_sound_cache(self, input_length: int) -> bool:
        config = self.network.config
        if "gemma" in config.model_type:  # Some releases let the window cut cross-attention's cache too.
            return input_length < (config.decoder.sliding_window or MAX_LENGTH)
        # 4.57 sizes the decoder's cache by the encoder's depth, and fails where that is too few.
        return (
            getattr(config, "num_decoder_layers", None) or config.decoder_layers
        ) <= config.num_hidden_layers

    def _positions(self, default: int) -> int:
        config = self.network.config
        stacks = (
            [config.decoder, getattr(config.encoder, "text_config", config.encoder)]
            if "gemma" in config.model_type
            else [config]
        )
        return min(getattr(stack, "max_position_embeddings", default) for stack in stacks)

    def _greedy(self, given: Fields, length: int) -> list[Fields]:
        if not length:
            return []
        result = self._generate(
            given, **_PLAIN, max_new_tokens=length, output_logits=True, output_scores=True
        )
        written = result.sequences[:, 1:]
        steps = zip(result.logits, written.T, strict=True)
        log_probs = torch.cat([logits.log_softmax(-1).gather(1, ids[:, None]) for logits, ids in steps], 1)
        best = torch.stack([scores.topk(2).values for scores in result.scores], 1)
        likeliest = torch.stack([logits.argmax(-1) for logits in result.logits], 1)
        rows = []
        for row, ids in enumerate(map(self._until_end, written.tolist())):
            count = len(ids)
            rows.append(
                {
                    "greedy_ids": ids,
                    "greedy_text": self._text(ids),
                    "greedy_log_probs": log_probs[row, :count].tolist(),
                    "greedy_margins": (best[row, :count, 0] - best[row, :count, 1]).tolist(),
                    "greedy_top_ids": likeliest[row, :count].tolist(),
                }
            )
        return rows

    def _should_search(self, question: Question) -> bool:
        if not self._generates or self._policy.beam_scoring != "transformers":
            return False
        if question.options and any(getattr(question.options, name) for name in ONNX_ONLY):
            return False
        is_plain = all(self._own(name, off) == off for name, off in _PLAIN.items()) and not self._own_length()
        # Where the reader found nothing to search with, but transformers did.
        is_greedy = self._policy.defaults.is_plain_greedy and not self._policy.choices
        return bool(question.options) or (is_greedy and not is_plain)

    def _saved_length(self) -> int:
        total = self._own("max_length", _DEFAULT_MAX_LENGTH)
        return self._own("max_new_tokens", 0 if total == _DEFAULT_MAX_LENGTH else total - 1)

    def _own_length(self) -> int:
        length = self._saved_length()
        return min(length, self._positions(length))

    def _search(self, prompts: Sequence[OraclePrompt]) -> list[str]:
        chosen = self._model.chosen
        # transformers' cut-off at 20 tokens is the one default that an export replaces.
        length = chosen.max_decode_length or self._own_length() or self._policy.defaults.max_decode_length
        length = min(length, chosen.decode_length_limit or length)
        stops = (False, True, "never")[self._policy.defaults.early_stopping]
        settings = {
            "num_beams": chosen.beam_size,
            "repetition_penalty": chosen.repetition_penalty and float(chosen.repetition_penalty),
            "no_repeat_ngram_size": chosen.no_repeat_ngram_size,
            "encoder_no_repeat_ngram_size": chosen.encoder_no_repeat_ngram_size,
            "length_penalty": chosen.length_penalty,
            "early_stopping": None if chosen.early_stopping is None else stops,
        }
        if chosen.min_decode_length is not None:
            settings |= {"min_new_tokens": chosen.min_decode_length, "min_length": 0}
        settings = {name: value for name, value in settings.items() if value is not None}
        # transformers would take a batch's padding for part of each input.
        reads_input = settings.get("encoder_no_repeat_ngram_size", self._own("encoder_no_repeat_ngram_size"))
        texts = {}
        for places in _batches(prompts, 1 if reads_input else _BATCH_ROWS):
            inputs = self._inputs([prompts[place] for place in places])
            start, banned = (
                self._start(chosen.target_prefix or ""),
                self._unknown() if chosen.ban_unknown else [],
            )
            rules = transformers.LogitsProcessorList([_Banning(banned), _Starting(start)])
            found = self._generate(inputs, **settings, max_new_tokens=length, logits_processor=rules)
            for place, ids in zip(places, found.sequences[:, 1:].tolist(), strict=True):
                texts[place] = self._text(self._until_end(ids))
        return [texts[place] for place in sorted(texts)]

    def _unknown(self) -> list[int]:
        """Some tokenizers have no unknown token, or name the end token in its place."""
        tokenizer = self._tokenizer
        own_ids = getattr(tokenizer, "target_encoder", {})  # Marian's separate_vocabs.
        return list(
            {own_ids.get(tokenizer.unk_token, tokenizer.unk_token_id)} - {None, tokenizer.eos_token_id}
        )

    def _start(self, target_prefix: str) -> list[int]:
        """The labels of a text that starts so, up to the end of that start."""
        if not target_prefix:
            return []
        labels = self._encode([target_prefix], side="text_target")["input_ids"][0].tolist()
        bare = self._tokenizer(text_target=target_prefix, add_special_tokens=False)["input_ids"]
        first = self._languages.get("forced_bos_token_id", self._own("forced_bos_token_id"))
        if first is None and labels == [
            self._own("decoder_start_token_id", self._own("bos_token_id")),
            *bare,
        ]:
            return bare  # As decoder_input_ids, these get no second start from generate().
        return (labels[: labels.index(bare[0])] if first is None else [first]) + bare

    def _until_end(self, ids: list[int]) -> list[int]:
        stops = torch.tensor(self._own("eos_token_id", [])).flatten().tolist()
        return ids[: next((place + 1 for place, token in enumerate(ids) if token in stops), len(ids))]
