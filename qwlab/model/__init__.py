"""One decoder for every family. It holds the weights; caches, the batch and the ops are passed in."""
