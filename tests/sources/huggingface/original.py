"""A checkpoint as its user runs it in transformers, and what an export of it has to match."""

import numpy as np
import torch
import transformers

from tests.builders.huggingface import PROMPTS
from tests.columns import to_rows, without_padding


class Original:
    def __init__(self, directory, network=None):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
        self.network = network or transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)

    def generate(self, texts=PROMPTS, **settings):
        batch = self.tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        return self.network.generate(**batch, **settings, return_dict_in_generate=True, output_scores=True)

    def texts(self, texts=PROMPTS, **settings):
        """An export keeps sentinels, so only these few special tokens are skipped."""
        silent = {getattr(self.tokenizer, f"{name}_token_id") for name in ("pad", "eos", "unk", "bos")}
        written = self.generate(texts, **settings).sequences[:, 1:].tolist()
        kept = [[i for i in ids if i not in silent and i < len(self.tokenizer)] for ids in written]
        return self.tokenizer.batch_decode(kept, clean_up_tokenization_spaces=False)

    @torch.no_grad()
    def assert_scores_match(self, export):
        rows = to_rows(export.run("score", {"inputs": PROMPTS, "targets": PROMPTS[::-1]}))
        for row, text, target in zip(map(without_padding, rows), PROMPTS, PROMPTS[::-1], strict=True):
            given = self.tokenizer(text, text_target=target, return_tensors="pt")
            assert (row["input_ids"], row["target_ids"]) == (
                given.input_ids[0].tolist(),
                given.labels[0].tolist(),
            )
            expected = self.network(**given).logits.log_softmax(-1).gather(-1, given.labels[..., None])
            np.testing.assert_allclose(row["token_log_probs"], expected.flatten(), atol=1e-4, rtol=0)
