"""The way out: tokens become text, in streams, batches and beams; or scores and readings."""
