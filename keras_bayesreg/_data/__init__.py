"""Reading, batching and shuffling data in every form that `fit` accepts."""
