"""Reads transformers' tokenizer files."""
