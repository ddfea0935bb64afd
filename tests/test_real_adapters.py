"""Two LoRAs are trained on the real T5-Small, and answer side by side."""

import random

import peft
import pytest
import torch
import transformers

import t5_export
from tests.builders.adapters import Peft

pytestmark = [pytest.mark.real_weights, pytest.mark.thorough]

BASE = "google-t5/t5-small"
PEOPLE = "Anna Peter Maria John Sofia David Laura Mark Emma Paul Nina Oscar Julia Tom Helen Victor".split()  # noqa: SIM905
TEAMS = {
    "invoice": "billing",
    "refund": "billing",
    "parcel": "shipping",
    "courier": "shipping",
    "password": "account",
}
FORMS = ("{0} wrote about the {1} today.", "The {1} is wrong, says {0}.", "Please help {0} with a {1}.")
LABELS = {"triage": lambda _, thing: f"team: {TEAMS[thing]}", "who": lambda person, _: f"It was {person}."}


def train(label, directory):
    chooser, tokenizer = random.Random(0), transformers.AutoTokenizer.from_pretrained(BASE)
    torch.manual_seed(0)
    settings = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=8, lora_alpha=32, target_modules=["q", "v"])
    network = peft.get_peft_model(transformers.AutoModelForSeq2SeqLM.from_pretrained(BASE), settings)
    optimizer = torch.optim.AdamW([x for x in network.parameters() if x.requires_grad], 3e-3)
    for _ in range(40):
        facts = [(chooser.choice(PEOPLE), chooser.choice(list(TEAMS))) for _ in range(8)]
        texts = [chooser.choice(FORMS).format(*own) for own in facts]
        batch = tokenizer(
            texts, text_target=[label(*own) for own in facts], padding=True, return_tensors="pt"
        )
        batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
        network(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    network.save_pretrained(directory)
    return directory


def test_trained_adapters_give_pefts_text_in_one_batch(tmp_path):
    adapters = {name: train(label, tmp_path / name) for name, label in LABELS.items()}
    model = t5_export.load(t5_export.export(BASE, tmp_path / "out", target="onnx", adapters=adapters).path)
    texts = [form.format(*own) for form in FORMS for own in (("Clara", "refund"), ("Hugo", "parcel"))]
    rows = [(text, name) for text in texts for name in (None, *adapters)]
    pefts = {name: Peft(BASE, adapters.get(name)) for name in (None, *adapters)}
    found = model.predict(
        [text for text, _ in rows], adapter=[name for _, name in rows], max_decode_length=24
    )
    assert found == [pefts[name].text(text, max_new_tokens=24) for text, name in rows]
    assert found[1:3] == ["team: billing", "It was Clara."]
