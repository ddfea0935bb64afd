"""ELMo as a SavedModel."""
