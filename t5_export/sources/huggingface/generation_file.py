"""Chooses the file whose settings `generate()` went by: there may be three, and they may disagree."""

from typing import Any

from t5_export.errors import InputError
from t5_export.sources.formats.folder import Folder
from t5_export.sources.formats.json_settings import JsonConfig
from t5_export.sources.huggingface.config import Config, report_unread
from t5_export.sources.huggingface.families.family import is_from_version_5
from t5_export.sources.notes import Notes

_FILE_NAME = "generation_config.json"
DEFAULT_MAX_LENGTH = 20
# Each table gives the value at which a setting does nothing.
APPLIED = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "do_sample": False,
    "early_stopping": False,
    "encoder_no_repeat_ngram_size": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "length_penalty": 1,
    "max_length": DEFAULT_MAX_LENGTH,
    "max_new_tokens": None,
    "min_length": 0,
    "min_new_tokens": None,
    "min_p": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "renormalize_logits": False,
    "repetition_penalty": 1,
    "sequence_bias": None,
    "suppress_tokens": None,
    "temperature": 1,
    "top_k": 50,
    "top_p": 1,
    "typical_p": 1,
}
# These change the text, and an export has no counterpart for them.
NOT_APPLIED = {
    "constraints": None,
    "diversity_penalty": 0,
    "dola_layers": None,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_decoder_ids": None,
    "guidance_scale": 1,
    "max_time": None,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "stop_strings": None,
    "token_healing": False,
    "watermarking_config": None,
}
NOT_APPLIED_IN_SAMPLING = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_EVERY_SETTING = APPLIED | NOT_APPLIED | NOT_APPLIED_IN_SAMPLING
# The only ones that transformers 4 looks at when it asks whether config.json was edited.
_AS_OLD_AS_CONFIG = {"diversity_penalty", "exponential_decay_length_penalty", "num_beam_groups"} | (
    APPLIED.keys() - {"max_new_tokens", "min_new_tokens", "min_p", "renormalize_logits", "sequence_bias"}
)
_TOKEN_IDS = ("bos_token_id", "decoder_start_token_id", "eos_token_id", "pad_token_id")
# Keys that cannot change the text, by the reason. Each is a regular expression.
_HARMLESS = {
    "it says where the file came from": r"_.*|transformers_version",
    "it chooses how to compute, and not what": r"use_cache|cache_\w+|max_cache_len|low_memory"
    r"|return_legacy_cache|prefill_chunk_size|compile_config|disable_compile|continuous_batching_config",
    "it chooses what is returned beside the text": r"output_\w+|return_dict_in_generate",
    "it speeds up a search without changing its result": r".*assistant.*|target_lookbehind"
    r"|prompt_lookup_num_tokens|max_matching_ngram_size",
    "an export refuses weights that give invalid values": r"remove_invalid_values",
}


def changed(settings: JsonConfig, neutral: dict[str, Any]) -> list[str]:
    return [key for key, value in neutral.items() if settings.take(key, value) not in (value, [], {})]


def in_force(base: Folder, overlay: Folder | None, config: Config, notes: Notes) -> JsonConfig:
    """The settings, less those that the user chose to ignore. An adapter's come before its base model's."""
    for part in config.with_sections():
        part.taken.update(_TOKEN_IDS, _EVERY_SETTING, ["force_bos_token_to_be_generated"])
    if decoder := config.sections.get("decoder"):  # transformers looks there for what the top leaves unsaid.
        unsaid = {*_TOKEN_IDS, *_EVERY_SETTING} - config.written_keys
        config.values |= {key: value for key, value in decoder.values.items() if key in unsaid}
    own = _saved_in(overlay, notes) if overlay and overlay.directory != base.directory else None
    if own is None:
        settings = _of_model(base, config, notes)
        if overlay and (path := overlay.find("config.json")) and path != config.path:
            _require_same_opening(JsonConfig(path), settings, config)
    elif own.values.keys() & {"decoder_start_token_id", "bos_token_id"}:
        settings = own
    else:
        # With no start token it cannot run alone, so it was passed to generate() over the model's own.
        settings = JsonConfig(own.path, _of_model(base, config, notes).values | own.values)
    for key in changed(settings, _EVERY_SETTING):
        if notes.is_overruled(settings.path, key):
            del settings.values[key]
    return settings


def _require_same_opening(theirs: JsonConfig, settings: JsonConfig, config: Config) -> None:
    """Weights that are older than generation_config.json name their language in their config.json."""
    for key in ("decoder_start_token_id", "forced_bos_token_id"):
        if theirs.values.get(key) not in (None, settings.values.get(key, config.values.get(key))):
            raise InputError(
                f"{theirs.path} and {settings.path} differ in {key}.\n"
                "Export the directory of the weights itself, if need be with the base model as --vocabulary."
            )


def _saved_in(folder: Folder, notes: Notes) -> JsonConfig | None:
    if (path := folder.find(_FILE_NAME)) is None:
        return None
    settings = JsonConfig(path)
    report_unread(settings, [*_EVERY_SETTING, *_TOKEN_IDS, *_HARMLESS.values()], notes)
    return settings


def _of_model(folder: Folder, config: Config, notes: Notes) -> JsonConfig:
    """generation_config.json, unless it is absent, or is a stale copy of what config.json says."""
    own = _saved_in(folder, notes)
    # A config class's own default, such as BART's forced end token, is no sign of an edit.
    defaults = config.family.defaults
    edited = [key for key in changed(config, _EVERY_SETTING) if config.values[key] != defaults.get(key)]
    # Nor is this old flag, which stays behind when saving moves every setting to generation_config.json.
    if config.flag("force_bos_token_to_be_generated") and "bos_token_id" in defaults:
        for settings in (config, own) if own and own.flag("_from_model_config") else (config,):
            settings.values.setdefault("forced_bos_token_id", config.take("bos_token_id"))
    if own is None:
        return config
    is_newer = bool(_AS_OLD_AS_CONFIG.intersection(edited)) and not is_from_version_5(config)
    winner: JsonConfig
    loser: JsonConfig
    if own.flag("_from_model_config") and is_newer:
        winner, loser, overruled = config, own, changed(own, _EVERY_SETTING)
    else:
        winner, loser, overruled = own, config, edited
    if lost := [key for key in overruled if winner.values.get(key) != loser.values[key]]:
        notes.append(
            f"{loser.path} sets {', '.join(lost)}, but the export goes by {winner.path}, like generate()."
        )
    return winner
