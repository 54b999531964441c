"""From a path or a hub id to one rank's weights.

`hub` finds the files and `metadata` says what they should hold: `configs` and `families` read the spec, and `layout`
lists the tensors that it implies. `inventory` matches those to the files' own. `weights` then picks this rank's slices,
which `matrices` fills through `reader`.

A plain text model can be read without `formats/`, `tower` (images) and `lora` (adapters).
"""
