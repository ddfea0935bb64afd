"""Tiny seeded models, written by the real transformers."""

import functools
import io
from pathlib import Path

CORPUS = """\
translate English to German: The house is wonderful, and the garden behind it is quiet.
Das Haus ist wunderbar, und der Garten dahinter ist schön und größer als früher.
translate English to French: That is good. C'est très bien, à côté de la fenêtre.
summarize: A quick brown fox jumps over the lazy dog while 12 zebras watch from 3,450 metres.
question: Why does it rain so often in June? context: Clouds (mostly grey) carry water - 6789 tons!
Hello world; we export a small model that reads text and writes text every day of the week.
"""
PROMPTS = (
    "translate English to German: The house is wonderful.",
    "summarize: A quick brown fox jumps over the lazy dog while twelve zebras watch from the hill.",
    "Hello world",
    "The <extra_id_0> walks in <extra_id_1> park",
    "",
    "  Größer,\tschöner 日本語 🙂 ",
    "question: Why does it rain? " * 6,
    "12 345",
)
SIZES = {"d_model": 32, "d_kv": 8, "num_heads": 4, "d_ff": 64, "num_layers": 2}
GATED_UNTIED = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}


@functools.cache
def sentencepiece_model(size=160):
    """Trained with T5's ids: pad 0, end 1, unknown 2."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.splitlines() * 4),
        model_writer=model,
        vocab_size=size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def tiny_tokenizer(directory, **settings):
    """Leaves spiece.model in `directory`, and returns the fast tokenizer that transformers makes of it."""
    import transformers

    path = Path(directory) / "spiece.model"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(sentencepiece_model())
    return transformers.T5TokenizerFast.from_pretrained(path.parent, **({"legacy": True} | settings))


def tiny_model(vocab_size, family="T5", head="ForConditionalGeneration", seed=0, **config_overrides):
    """Random weights that behave like trained ones: the output follows the prompt, and soon ends."""
    import torch
    import transformers

    config = getattr(transformers, f"{family}Config")(
        **(SIZES | {"vocab_size": vocab_size, "decoder_start_token_id": 0} | config_overrides)
    )
    torch.manual_seed(seed)
    model = getattr(transformers, family + head)(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_()
            if name == "decoder.final_layer_norm.weight":
                weight.copy_(weight.sign() + 0.1 * weight)  # Or a tied model would repeat its last token.
            elif "layer_norm" in name:
                weight.mul_(0.1).add_(1)
            elif name.endswith(".q.weight"):
                weight.mul_(1.5 * (config.d_model * config.d_kv) ** -0.5)
            elif name.endswith(".wo.weight"):
                weight.mul_(2 * weight.shape[1] ** -0.5)
            elif name != "shared.weight" and "relative_attention_bias" not in name:
                weight.mul_(weight.shape[1] ** -0.5)
        if hasattr(model, "lm_head"):
            _make_it_end(model, torch)
    return model


def _make_it_end(model, torch):
    """Takes away the tokens that would win whatever the input, and lets the end token win now and then."""
    head = model.lm_head.weight
    head[140:] *= 0.7  # Mostly sentinels, which make dull text.
    inputs, outputs = torch.randint(3, 140, (2, 48, 12))
    outputs[:, 0] = 0
    states = model(input_ids=inputs, decoder_input_ids=outputs, output_hidden_states=True)
    states = states.decoder_hidden_states[-1]
    for usual in (states.mean((0, 1)), states[:, 0].mean(0) - states.mean((0, 1))):
        head[1:] -= torch.outer(head[1:] @ usual, usual) / usual.dot(usual)
    logits = states.flatten(0, 1) @ head.T
    head[1] /= (logits[:, 1] / logits[:, 2:].amax(1)).quantile(0.85)
    head[1] -= logits[:, 2:].amax(1).mean() * usual / usual.dot(usual)  # But seldom at the first step.


def tiny_t5(directory, **config_overrides):
    """Saves a T5 1.0 and its tokenizer. Takes T5Config's settings, such as **GATED_UNTIED, and `seed`."""
    # None is what the constructor defaults to. It puts no space before the first word.
    tokenizer = tiny_tokenizer(directory, add_prefix_space=None)
    tokenizer.save_pretrained(directory)
    tiny_model(**({"vocab_size": len(tokenizer) + 12} | config_overrides)).save_pretrained(directory)
    return Path(directory)
