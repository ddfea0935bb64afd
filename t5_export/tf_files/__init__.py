"""TensorFlow's checkpoints and SavedModels: reading them, running them, and the platforms' rules."""
