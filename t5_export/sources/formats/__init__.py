"""File formats and the hub, apart from any one kind of model."""
