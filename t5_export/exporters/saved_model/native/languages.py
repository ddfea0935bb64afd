"""`runtime.decoding.languages.Languages.direction` as TensorFlow ops, from tables that it fills."""

from typing import NamedTuple

import tensorflow as tf

from t5_export.exporters.saved_model.native import faults
from t5_export.exporters.saved_model.native.text_ops import look_up, rewrite
from t5_export.exporters.saved_model.native.tokenizer import Frames
from t5_export.runtime.api import languages as rules
from t5_export.runtime.api.errors import OptionError
from t5_export.runtime.api.languages import LONGEST_SPELLING, Language, Languages, Side
from t5_export.runtime.text.vocabulary import NO_ID, SpecialTokens

_SHARED_LETTERS = (3, 2)  # An unknown language's nearest are those that start as it does.


class Directions(NamedTuple):
    """Each tensor has a value for every row. A row with an error has some that can be computed with."""

    texts: tf.Tensor  # The inputs, each behind its prefix: the export's own too.
    source: Frames | None
    target: Frames | None  # Around a text that is scored or ranked.
    starts: tf.Tensor  # The decoder's first input.
    forced_first: tf.Tensor  # NO_ID in a row that has none.
    errors: tf.Tensor


class GraphLanguages:
    def __init__(self, languages: Languages, prefix: str, special: SpecialTokens) -> None:
        self._languages, self._prefix, self._special = languages, prefix, special

    def directions(
        self, sources: tf.Tensor, targets: tf.Tensor, texts: tf.Tensor, writes: bool = True
    ) -> Directions:
        """Strings [rows]; an empty code is none. Rows that are only encoded need no target token."""
        rows, first = tf.shape(texts), self._special.forced_first
        usual = Directions(
            self._prefix + texts if self._prefix else texts,
            source=None,
            target=None,
            starts=tf.fill(rows, self._special.start),
            forced_first=tf.fill(rows, NO_ID if first is None else first),
            errors=tf.fill(rows, ""),
        )
        if not self._languages:
            return usual._replace(errors=faults.unless(tf.equal(sources + targets, ""), rules.NO_LANGUAGES))
        if self._languages.has_tokens:
            return self._with_tokens(usual, sources, targets if writes else None)
        if self._languages.is_tagged:
            prefixes, errors = self._tags(sources, targets, texts)
        else:
            prefixes, errors = self._pair_prefixes(sources, targets)
            is_plain = tf.equal(sources + targets, "")
            prefixes = tf.where(is_plain | tf.equal(prefixes, ""), self._prefix, prefixes)
            errors = tf.where(is_plain, "", errors)
        return usual._replace(texts=prefixes + texts, errors=errors)

    def _with_tokens(self, usual: Directions, sources: tf.Tensor, targets: tf.Tensor | None) -> Directions:
        read, errors = self._tokens(sources, "source")
        found = usual._replace(source=self._frames(read), errors=errors)
        if targets is None:
            return found
        written, later = self._tokens(targets, "target")
        is_untagged = tf.equal(_folded(targets), rules.UNTAGGED)
        found = found._replace(
            target=self._frames(tf.where(is_untagged, NO_ID, written)),
            errors=faults.first_of(errors, tf.where(is_untagged, "", later)),
        )
        if self._languages.token_starts_decoder:
            return found._replace(starts=tf.where(is_untagged, usual.starts, written))
        return found._replace(forced_first=tf.where(is_untagged, usual.forced_first, written))

    def _tokens(self, spellings: tf.Tensor, side: Side) -> tuple[tf.Tensor, tf.Tensor]:
        places, errors = self._find(spellings, side)
        tokens = [language.token for language in self._languages.of(side)]
        errors = tf.where(tf.equal(spellings, ""), self._languages.missing(side), errors)
        return tf.gather([tokens[0], *tokens], places), errors

    def _frames(self, tokens: tf.Tensor) -> Frames:
        column = tf.reshape(tokens, [-1, 1])
        return (
            Frames(column[:, :0], column)
            if self._languages.token_comes_last
            else Frames(column, column[:, :0])
        )

    def _tags(self, sources: tf.Tensor, targets: tf.Tensor, texts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        default, prefix = rules.without_tag(self._prefix)
        asked = tf.where(tf.equal(targets, ""), default, targets)
        is_untagged = tf.equal(_folded(asked), rules.UNTAGGED)
        tags, errors = self._pair_prefixes(sources, asked)
        tags, errors = tf.where(is_untagged, "", tags), tf.where(is_untagged, "", errors)
        if prefix:
            return tags + prefix, errors
        heads = tf.strings.unicode_transcode(
            tf.strings.substr(texts, 0, rules.TAG_BYTES), "ISO-8859-1", "UTF-8"
        )
        own = rewrite(heads, [(f"{rules.TAG}.*|.*", r"\1")])
        own_tags, own_errors = self._pair_prefixes(sources, own)
        opening = "the text starts with >>" + faults.quoted(own) + "<<, "
        is_chosen = tf.not_equal(targets, "") & ~is_untagged
        own_errors = faults.first_of(
            own_errors,
            faults.unless(
                tf.equal(own_tags, ">>" + own + "<< "), opening + rules.MISSPELLED + faults.quoted(own_tags)
            ),
            tf.where(is_chosen, errors, ""),
            faults.unless(~is_chosen | tf.equal(own_tags, tags), opening + rules.OTHER_TAG),
        )
        has_own = tf.not_equal(own, "")
        return tf.where(has_own, "", tags), tf.where(has_own, own_errors, errors)

    def _pair_prefixes(self, sources: tf.Tensor, targets: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        languages = self._languages
        if languages.reads_any:
            sources = tf.fill(tf.shape(sources), "")
        (read, errors), (written, later) = self._find(sources, "source"), self._find(targets, "target")
        readable, writable = (["", *(x.code for x in languages.of(side))] for side in ("source", "target"))
        table = [_outcome(languages, source, target) for source in readable for target in writable]
        outcomes = tf.gather(table, read * len(writable) + written)
        return outcomes[:, 0], faults.first_of(errors, later, outcomes[:, 1])

    def _find(self, spellings: tf.Tensor, side: Side) -> tuple[tf.Tensor, tf.Tensor]:
        """Each language's place among those of the side, from 1, and 0 for none or an error."""
        places = {language: place for place, language in enumerate(self._languages.of(side), 1)}
        table = {**self._languages.regional_spellings(side), **self._languages.spellings(side)}
        keys = _folded(spellings)
        is_listed = look_up([(key, 1) for key in table], keys, 0) > 0
        keys = tf.where(is_listed, keys, rewrite(keys, [rules.ANY_REGION]))
        found = look_up([(key, places[x[0]]) for key, x in table.items() if len(x) == 1], keys, 0)
        ambiguous = {key: rules.ambiguity(fitting) for key, fitting in table.items() if len(fitting) > 1}
        advice = [
            _texts_by(self._advice(side, count), tf.strings.substr(keys, 0, count))
            for count in _SHARED_LETTERS
        ]
        named, choice = (
            f"{side}_language '" + faults.quoted(_shown(spellings)) + "'",
            _texts_by(ambiguous, keys),
        )
        unknown = "unknown " + named + ": " + faults.first_of(*advice, self._languages.advice((), side))
        errors = tf.where(tf.equal(choice, ""), unknown, named + " " + choice)
        return found, faults.unless((found > 0) | tf.equal(spellings, ""), errors)

    def _advice(self, side: Side, letters: int) -> dict[str, str]:
        nearest: dict[str, list[Language]] = {}
        for key, fitting in self._languages.spellings(side).items():
            nearest.setdefault(key[:letters], []).extend(fitting)
        return {start: self._languages.advice(found, side) for start, found in nearest.items()}


def _outcome(languages: Languages, source: str, target: str) -> tuple[str, str]:
    try:
        return languages.pair_prefix(source, target), ""
    except OptionError as error:
        return "", str(error)


def _texts_by(table: dict[str, str], keys: tf.Tensor) -> tf.Tensor:
    return tf.gather(
        ["", *table.values()], look_up([(key, place) for place, key in enumerate(table, 1)], keys, 0)
    )


def _shown(spellings: tf.Tensor) -> tf.Tensor:
    return tf.strings.unicode_transcode(tf.strings.substr(spellings, 0, LONGEST_SPELLING), "UTF-8", "UTF-8")


def _folded(spellings: tf.Tensor) -> tf.Tensor:
    return tf.strings.lower(rewrite(_shown(spellings), rules.SPELLING_RULES))
