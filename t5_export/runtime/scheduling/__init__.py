"""Which tasks run, where and when: fairness, deadlines and memory. It knows no tensors and no texts."""
