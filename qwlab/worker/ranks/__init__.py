"""Tensor parallelism: a process for each rank, and the group that sends them all the same steps."""
