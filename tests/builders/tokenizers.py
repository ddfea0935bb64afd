"""Tiny tokenizers of every kind, written by the real libraries. Each function fills a directory."""

import functools
import io
import json

import sentencepiece
import tokenizers
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from tests.builders import families, translators, windowed
from tests.builders.huggingface import CORPUS, sentencepiece_model, tiny_tokenizer

FAST, SLOW = {}, {}  # By the tokenizer of transformers that an export must follow.
LINES = CORPUS.splitlines() * 4
LLAMA_PIECES = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 400}
LLAMA_PIECES |= {"unk_id": 0, "bos_id": 1, "eos_id": 2, "pad_id": -1}


def kind(kinds):
    return lambda write: kinds.setdefault(write.__name__, write)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def with_added_tokens(tokenizer):
    token = transformers.AddedToken
    tokenizer.add_tokens(["{", "}", "new york", "new", "ﬁn", "\\1", token("$", normalized=False)])
    tokenizer.add_special_tokens({"sep_token": "<sep>", "mask_token": token("[X]", lstrip=True, rstrip=True)})
    return tokenizer


@functools.cache
def trained(**options):
    model = io.BytesIO()
    usual = {
        "vocab_size": 160,
        "pad_id": 0,
        "eos_id": 1,
        "unk_id": 2,
        "bos_id": -1,
        "character_coverage": 1.0,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=model,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **usual | options,
    )
    return model.getvalue()


def slow_t5(directory, legacy=True, **options):
    (directory / "spiece.model").write_bytes(trained(**options))
    return transformers.T5Tokenizer(str(directory / "spiece.model"), legacy=legacy)


def generic(directory, backend, frame="$A </s>", **settings):
    framing = [(token, backend.token_to_id(token)) for token in frame.split() if token != "$A"]
    backend.post_processor = processors.TemplateProcessing(frame, special_tokens=framing)
    named = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named | settings)
    fast.save_pretrained(directory)


def trained_bpe(pre_tokenizer, special=(), **options):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(**options))
    backend.pre_tokenizer = pre_tokenizer
    special = ["<pad>", "</s>", "<unk>", *special]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=200 + len(special), special_tokens=special, show_progress=False
    )
    backend.train_from_iterator(LINES, trainer)
    return backend


@kind(FAST)
def plain(directory):
    tiny_tokenizer(directory).save_pretrained(directory)


@kind(FAST)
def not_legacy(directory):
    with_added_tokens(tiny_tokenizer(directory, legacy=False)).save_pretrained(directory)


@kind(FAST)
def no_prefix_space(directory):
    tiny_tokenizer(directory, add_prefix_space=False).save_pretrained(directory)


@kind(FAST)
def added_tokens(directory):
    with_added_tokens(tiny_tokenizer(directory)).save_pretrained(directory)
    (directory / "spiece.model").unlink()


@kind(FAST)
def single_words(directory):
    tokenizer = tiny_tokenizer(directory)
    alone = [transformers.AddedToken(text, single_word=True, normalized=False) for text in ("new", "<hl>")]
    tokenizer.add_tokens(alone)
    tokenizer.save_pretrained(directory)


@kind(FAST)
def saved_by_the_slow_tokenizer(directory):
    with_added_tokens(slow_t5(directory, legacy=False)).save_pretrained(directory)


@kind(FAST)
def files_of_2021(directory):
    size = len(tiny_tokenizer(directory))
    (directory / "added_tokens.json").write_text(json.dumps({"<sep>": size, "<hl>": size + 1}))
    (directory / "special_tokens_map.json").write_text('{"eos_token": "</s>", "sep_token": "<sep>"}')
    (directory / "config.json").write_text('{"model_type": "t5"}')


@kind(FAST)
def no_sentinels(directory):
    (directory / "spiece.model").write_bytes(sentencepiece_model())
    (directory / "tokenizer_config.json").write_text('{"tokenizer_class": "T5Tokenizer", "extra_ids": 0}')


@kind(FAST)
def other_settings(directory):
    with_added_tokens(tiny_tokenizer(directory, add_prefix_space=None)).save_pretrained(directory)
    settings = {"truncation_side": "left", "split_special_tokens": True, "do_lower_case": True}
    edit(directory / "tokenizer_config.json", **settings)


@kind(FAST)
def madlad(directory):
    slow_t5(directory, unk_id=0, pad_id=1, eos_id=2).save_pretrained(directory)


@kind(FAST)
def sentencepiece_bpe(directory):
    with_added_tokens(slow_t5(directory, model_type="bpe", user_defined_symbols="<hl>")).save_pretrained(
        directory
    )


@kind(FAST)
def sentencepiece_bpe_saved_fast(directory):
    sentencepiece_bpe(directory)
    transformers.AutoTokenizer.from_pretrained(directory).save_pretrained(directory)
    edit(directory / "tokenizer_config.json", add_prefix_space=None)
    (directory / "spiece.model").unlink()


@kind(FAST)
def lower_case_nfkc(directory):
    backend = tiny_tokenizer(directory).backend_tokenizer
    squeeze = normalizers.Replace(tokenizers.Regex(r"\s+"), " ")
    backend.normalizer = normalizers.Sequence(
        [normalizers.Nmt(), normalizers.NFKC(), squeeze, normalizers.Lowercase()]
    )
    backend.enable_truncation(9, direction="left")
    generic(directory, backend)


@kind(FAST)
def no_accents_and_single_digits(directory):
    words = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(), pre_tokenizers.Digits(individual_digits=True)]
    )
    backend = trained_bpe(words, unk_token="<unk>")
    backend.normalizer = normalizers.Sequence(
        [normalizers.NFD(), normalizers.StripAccents(), normalizers.Strip()]
    )
    generic(directory, backend)


@kind(FAST)
def fast_byte_fallback(directory):
    """As Llama's: no words, and pieces of several spaces."""
    in_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    backend = trained_bpe(
        pre_tokenizers.Metaspace(), in_bytes, unk_token="<unk>", byte_fallback=True, fuse_unk=True
    )
    description = json.loads(backend.to_str())
    description |= {"added_tokens": description["added_tokens"][:3], "pre_tokenizer": None}
    backend = tokenizers.Tokenizer.from_str(json.dumps(description))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    joining = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    backend.decoder = decoders.Sequence(joining)
    generic(directory, backend)


@kind(FAST)
def pile_t5(directory):
    (directory / "tokenizer.model").write_bytes(trained(**LLAMA_PIECES))
    tokenizer = transformers.LlamaTokenizerFast.from_pretrained(directory, legacy=False)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<extra_id_0>"]})
    tokenizer.save_pretrained(directory)
    edit(directory / "tokenizer_config.json", add_bos_token=False, add_eos_token=True)


@kind(FAST)
def gemma(directory):
    """As Gemma 3's, it has more added tokens than are tried in turn."""
    tokenizer = windowed.gemma_tokenizer(directory)
    spare = [f"<extra_id_{number}>" for number in range(300)]
    tokenizer.add_tokens([transformers.AddedToken(x, normalized=False) for x in ("<", "<extra_id_", *spare)])
    tokenizer.save_pretrained(directory)


@kind(FAST)
def gemma_without_tokenizer_json(directory):
    (directory / "tokenizer.model").write_bytes(windowed.gemma_pieces())
    tokenizer = transformers.GemmaTokenizer(str(directory / "tokenizer.model"), add_eos_token=True)
    with_added_tokens(tokenizer).save_pretrained(directory)


@kind(FAST)
def kobart(directory):
    backend = trained_bpe(pre_tokenizers.Metaspace(), unk_token="<unk>")
    lower = normalizers.BertNormalizer(clean_text=False, handle_chinese_chars=False)
    backend.normalizer, backend.decoder = (
        normalizers.Sequence([normalizers.NFKC(), lower]),
        decoders.Metaspace(),
    )
    generic(directory, backend, frame="$A")


@kind(FAST)
def two_tokens_after_the_text(directory):
    backend = trained_bpe(pre_tokenizers.Whitespace(), ["<cls>"], unk_token="<unk>")
    generic(directory, backend, frame="$A </s> <cls>")


def word_pieces(directory):
    trainer = tokenizers.BertWordPieceTokenizer(lowercase=False)
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    trainer.train_from_iterator([*LINES, "日本 e'"], 260, 1, special_tokens=special, show_progress=False)
    # The trainer's order varies from run to run.
    pieces = [*special, *sorted(trainer.get_vocab().keys() - {*special})]
    (directory / "vocab.txt").write_text("\n".join(pieces) + "\n", encoding="utf-8")
    return str(directory / "vocab.txt")


@kind(FAST)
def bert(directory):
    tokenizer = transformers.BertTokenizerFast(word_pieces(directory), do_lower_case=False)
    with_added_tokens(tokenizer).save_pretrained(directory)
    edit(directory / "tokenizer_config.json", sep_token="[SEP]")


@kind(FAST)
def bert_from_its_vocab_txt(directory):
    word_pieces(directory)
    (directory / "config.json").write_text('{"model_type": "bart", "tokenizer_class": "BertTokenizer"}')


@kind(FAST)
def gpt_2(directory):
    families.bart_tokenizer(directory)
    (directory / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "GPT2Tokenizer", "pad_token": "<pad>"}'
    )


@kind(FAST)
def xlm_roberta_from_its_pieces(directory):
    transformers.XLMRobertaTokenizer(translators.fairseq_pieces(directory)).save_pretrained(directory)


@kind(FAST)
def nllb(directory):
    tokenizer = translators.nllb_tokenizer(directory)
    tokenizer.add_special_tokens(
        {"additional_special_tokens": ["tyv_Cyrl"]}, replace_additional_special_tokens=False
    )
    tokenizer.save_pretrained(directory)


@kind(FAST)
def nllb_from_its_pieces(directory):
    path = translators.fairseq_pieces(directory, "bpe")
    transformers.NllbTokenizer(path, legacy_behaviour=True).save_pretrained(directory)


@kind(FAST)
def mbart25_from_its_pieces(directory):
    translators.fairseq_pieces(directory)
    (directory / "config.json").write_text('{"model_type": "mbart"}')


@kind(FAST)
def mbart50_from_its_pieces(directory):
    transformers.MBart50Tokenizer(translators.fairseq_pieces(directory)).save_pretrained(directory)


@kind(SLOW)
def mbart50_with_a_newline(directory):
    tokenizer = transformers.MBart50Tokenizer(translators.fairseq_pieces(directory))
    tokenizer.add_tokens(["\n"])
    tokenizer.save_pretrained(directory)


@kind(SLOW)
def m2m(directory):
    translators.m2m_tokenizer(directory).save_pretrained(directory)


@kind(SLOW)
def bartpho(directory):
    pieces = sentencepiece.SentencePieceProcessor(model_file=(path := translators.fairseq_pieces(directory)))
    counts = "".join(f"{pieces.id_to_piece(index)} 1\n" for index in range(len(pieces) - 9, 2, -1))
    (directory / "dict.txt").write_text(counts, encoding="utf-8")
    transformers.BartphoTokenizer(path, str(directory / "dict.txt")).save_pretrained(directory)


@kind(SLOW)
def marian_with_separate_vocabularies(directory):
    families.marian_tokenizer(directory, separate_vocabs=True).save_pretrained(directory)


@kind(FAST)
def barthez(directory):
    (directory / "sentencepiece.bpe.model").write_bytes(trained(bos_id=0, pad_id=1, eos_id=2, unk_id=3))
    transformers.BarthezTokenizerFast.from_pretrained(directory).save_pretrained(directory)


@kind(FAST)
def xlm_roberta(directory):
    (directory / "sentencepiece.bpe.model").write_bytes(trained(unk_id=0, bos_id=1, eos_id=2, pad_id=-1))
    transformers.XLMRobertaTokenizerFast.from_pretrained(directory).save_pretrained(directory)


@kind(FAST)
def pieces_of_several_words(directory):
    backend = trained_bpe(pre_tokenizers.Metaspace(split=False), unk_token="<unk>", fuse_unk=True)
    backend.decoder = decoders.Metaspace()
    generic(directory, backend)


@kind(FAST)
def some_bytes_missing(directory):
    backend = trained_bpe(pre_tokenizers.ByteLevel())
    backend.normalizer, backend.decoder = normalizers.NFC(), decoders.ByteLevel()
    generic(directory, backend)


@kind(FAST)
def bart(directory):
    with_added_tokens(families.bart_tokenizer(directory)).save_pretrained(directory)
    edit(directory / "tokenizer_config.json", sep_token="</s>")


@kind(FAST)
def bart_with_a_prefix_space(directory):
    families.bart_tokenizer(directory).save_pretrained(directory)
    edit(directory / "tokenizer_config.json", add_prefix_space=True, truncation_side="left")


@kind(FAST)
def codet5(directory):
    """As published: no tokenizer.json, and the sentinels take the space before them."""
    backend = tokenizers.ByteLevelBPETokenizer()
    sentinels = [f"<extra_id_{number}>" for number in range(100)]
    special = ["<pad>", "<s>", "</s>", "<unk>", "<mask>", *sentinels]
    backend.train_from_iterator(LINES, 520, special_tokens=special, show_progress=False)
    backend.save_model(str(directory))
    listed = [{"content": name, "lstrip": True, "normalized": True} for name in sentinels]
    (directory / "special_tokens_map.json").write_text(json.dumps({"additional_special_tokens": listed}))
    (directory / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "RobertaTokenizer", "errors": "replace"}'
    )


@kind(FAST)
def pegasus(directory):
    with_added_tokens(families.pegasus_tokenizer(directory)).save_pretrained(directory)


@kind(FAST)
def pegasus_of_2020(directory):
    (directory / "spiece.model").write_bytes(trained(user_defined_symbols="<hl>"))
    (directory / "config.json").write_text('{"model_type": "pegasus"}')


@kind(SLOW)
def pegasus_with_added_tokens(directory):
    (directory / "spiece.model").write_bytes(trained())
    tokenizer = transformers.PegasusTokenizer(str(directory / "spiece.model"))
    tokenizer.add_tokens(["{", "new york"])
    tokenizer.save_pretrained(directory)


@kind(SLOW)
def marian(directory):
    families.marian_tokenizer(directory).save_pretrained(directory)


@kind(SLOW)
def marian_with_added_tokens(directory):
    with_added_tokens(families.marian_tokenizer(directory)).save_pretrained(directory)


@kind(SLOW)
def newline_as_an_added_token(directory):
    tokenizer = slow_t5(directory)
    tokenizer.add_tokens(["\n", "\t", "{"])
    tokenizer.save_pretrained(directory)


@kind(SLOW)
def byte_fallback(directory):
    slow_t5(directory, byte_fallback=True, vocab_size=400).save_pretrained(directory)


@kind(SLOW)
def bpe_with_byte_fallback_not_legacy(directory):
    options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 400, "bos_id": 3}
    with_added_tokens(slow_t5(directory, legacy=False, **options)).save_pretrained(directory)


@kind(SLOW)
def spaces_kept_not_legacy(directory):
    options = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "vocab_size": 400}
    slow_t5(directory, legacy=False, byte_fallback=True, **options).save_pretrained(directory)


@kind(SLOW)
def spaces_as_suffixes(directory):
    slow_t5(directory, treat_whitespace_as_suffix=True).save_pretrained(directory)


@kind(SLOW)
def characters(directory):
    slow_t5(directory, model_type="char").save_pretrained(directory)
    edit(directory / "tokenizer_config.json", split_special_tokens=True, truncation_side="left")


@kind(SLOW)
def whole_words(directory):
    with_added_tokens(slow_t5(directory, model_type="word")).save_pretrained(directory)


@kind(SLOW)
def byt5(directory):
    with_added_tokens(transformers.ByT5Tokenizer()).save_pretrained(directory)


@kind(SLOW)
def byt5_of_2021(directory):
    ends = {"content": "</s>", "lstrip": False, "rstrip": False, "normalized": True, "__type": "AddedToken"}
    sentinels = [f"<extra_id_{number}>" for number in range(125)]
    settings = {"eos_token": ends, "extra_ids": 125, "additional_special_tokens": sentinels}
    (directory / "tokenizer_config.json").write_text(
        json.dumps(settings | {"tokenizer_class": "ByT5Tokenizer"})
    )


KINDS = FAST | SLOW
