"""Probes and edits on the device."""
