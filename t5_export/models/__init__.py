"""The neutral descriptions of models, where sources and exporters meet."""
