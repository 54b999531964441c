"""From a path or a hub id to one rank's weights.

`hub` finds the files and `metadata` says what they should hold. `inventory` matches that to their tensors.
`weights` then picks this rank's slices, which `matrices` fills through `reader`.
"""
