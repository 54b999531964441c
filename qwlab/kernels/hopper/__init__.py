"""Hopper's own versions of the two kernels that bound prefill, in Gluon: Triton with layouts and pipelines spelt out.

Triton's interpreter cannot run them, so only a GPU checks them. Other cards and shapes take the general kernels.
"""
