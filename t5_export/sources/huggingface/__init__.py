"""Reads what transformers and PEFT save."""
