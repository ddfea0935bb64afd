"""Writes a checkpoint of a published shape with random weights, for tools/benchmark.py.

    python tools/random_checkpoint.py nllb|t5gemma2|longt5 DIRECTORY

The shapes are NLLB-200-distilled-600M, T5Gemma 2 270M-270M (which needs transformers 5) and LongT5
transient-global Base. A vocabulary is another model's pieces, filled up to size. No output ends by itself.
"""

import sys
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from sentencepiece import sentencepiece_model_pb2

_SENTINELS = 100


def _copy_pieces(repository: str, name: str, count: int, directory: Path) -> None:
    source = huggingface_hub.hf_hub_download(repository, name)
    pieces = sentencepiece_model_pb2.ModelProto.FromString(Path(source).read_bytes())
    for number in range(count - len(pieces.pieces)):
        pieces.pieces.add(piece=f"▁filler{number}", score=-30)
    (directory / name).write_bytes(pieces.SerializeToString())


def _t5_tokenizer(directory: Path, size: int, **settings: Any) -> Any:
    _copy_pieces("google-t5/t5-small", "spiece.model", size - _SENTINELS, directory)
    return transformers.T5TokenizerFast.from_pretrained(directory, **settings)


def _nllb(directory: Path) -> tuple[Any, Any]:
    _copy_pieces("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model", 256_000, directory)
    tokenizer = transformers.NllbTokenizerFast.from_pretrained(directory, src_lang="eng_Latn")
    # The configuration's other defaults are the 600M's.
    config = transformers.M2M100Config(
        vocab_size=256_206, d_model=1024, encoder_layerdrop=0, decoder_layerdrop=0
    )
    model = transformers.M2M100ForConditionalGeneration(config)
    model.generation_config.forced_bos_token_id = tokenizer.convert_tokens_to_ids("deu_Latn")
    return model, tokenizer


def _t5gemma2(directory: Path) -> tuple[Any, Any]:
    tokenizer = _t5_tokenizer(directory, 262_208, bos_token="<extra_id_0>")
    text = {
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 18,
        "sliding_window": 512,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "bos_token_id": tokenizer.bos_token_id,
    }
    # Neither an export nor CTranslate2 has the vision tower, so it is as small as can be.
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = {"text_config": text, "vision_config": vision | {"image_size": 256, "vision_use_head": False}}
    config = transformers.T5Gemma2Config(encoder=encoder, decoder=text)  # type: ignore[attr-defined]
    return transformers.AutoModelForSeq2SeqLM.from_config(config, dtype=torch.bfloat16), tokenizer


def _longt5(directory: Path) -> tuple[Any, Any]:
    config = transformers.LongT5Config(
        d_model=768,
        d_ff=2048,
        num_layers=12,
        num_heads=12,
        tie_word_embeddings=False,
        feed_forward_proj="gated-gelu",
        encoder_attention_type="transient-global",
        decoder_start_token_id=0,
    )
    model = transformers.LongT5ForConditionalGeneration(config)
    with torch.no_grad():
        model.lm_head.weight.normal_(std=config.d_model**-0.5)[config.eos_token_id] = 0
    return model, _t5_tokenizer(directory, 32_100)


def main(shape: str, directory: Path) -> None:
    build = {"nllb": _nllb, "t5gemma2": _t5gemma2, "longt5": _longt5}[shape]
    directory.mkdir(parents=True)
    torch.manual_seed(0)
    for part in build(directory):
        part.save_pretrained(directory)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
