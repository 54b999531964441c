"""One file for each way of storing weights."""
