"""Who holds which page and slot. Only ids: the tensors are the worker's."""
