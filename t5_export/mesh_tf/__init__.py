"""Everything that imports t5 or Mesh-TF, or knows their insides."""
