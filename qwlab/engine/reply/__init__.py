"""The way out: tokens become text, in streams, batches and beams."""
