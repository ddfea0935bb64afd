"""Seeded LoRAs, written by the real PEFT, and what PEFT then answers."""

import json

import peft
import torch
import transformers


def lora(base, directory, seed=0, strength=0.05, generation=None, loader="AutoModelForSeq2SeqLM", **settings):
    torch.manual_seed(seed)
    network = getattr(transformers, loader).from_pretrained(base)
    adapted = peft.get_peft_model(network, peft.LoraConfig(**({"r": 4, "lora_alpha": 6} | settings)))
    with torch.no_grad():
        for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
            weight.add_(strength * torch.randn_like(weight))
    adapted.save_pretrained(directory, save_embedding_layers=False)
    if generation:
        (directory / "generation_config.json").write_text(json.dumps(generation))
    return directory


class Peft:
    """The base with one adapter, or with none."""

    def __init__(self, base, adapter=None):
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        # Only this attention caps T5Gemma's scores.
        self._network = transformers.AutoModelForSeq2SeqLM.from_pretrained(base, attn_implementation="eager")
        if adapter:
            self._network = peft.PeftModel.from_pretrained(self._network, adapter).get_base_model()
        self._network.eval()

    def _inputs(self, text):
        return self._tokenizer(text, return_tensors="pt", return_token_type_ids=False)

    def ids(self, text, **settings):
        return self._network.generate(**self._inputs(text), **settings)[0, 1:].tolist()

    def text(self, text, **settings):
        return self._tokenizer.decode(self.ids(text, **settings), skip_special_tokens=True)

    @torch.no_grad()
    def score(self, text, target):
        labels = self._tokenizer(text_target=target, return_tensors="pt").input_ids
        return -self._network(**self._inputs(text), labels=labels).loss.item() * labels.numel()
