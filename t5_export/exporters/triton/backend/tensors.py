"""The tensors that a format 1 config lacks. Both the config's writer and the running model read these."""

from typing import NamedTuple


class Tensor(NamedTuple):
    name: str
    data_type: str
    size: int  # After the batch dimension. -1 varies.


SIGNATURE_INPUTS = (
    Tensor("signature", "TYPE_STRING", 1),
    Tensor("targets", "TYPE_STRING", 1),
    Tensor("choices", "TYPE_STRING", -1),
)
COUNTS = (
    Tensor("input_tokens", "TYPE_INT32", 1),
    Tensor("output_tokens", "TYPE_INT32", 1),
    Tensor("truncated", "TYPE_BOOL", 1),
)
FINISHED = Tensor("finished", "TYPE_BOOL", 1)
SIGNATURE_OUTPUTS = (
    FINISHED,
    Tensor("probabilities", "TYPE_FP32", -1),
    Tensor("embeddings", "TYPE_FP32", -1),
    Tensor("target_tokens", "TYPE_INT32", 1),
    Tensor("token_log_probs", "TYPE_FP32", -1),
    Tensor("input_ids", "TYPE_INT32", -1),
    Tensor("target_ids", "TYPE_INT32", -1),
    Tensor("top_ids", "TYPE_INT32", -1),
)
STREAM_SUMMARY = (*COUNTS, FINISHED)
