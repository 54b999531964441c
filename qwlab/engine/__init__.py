"""The host: it decides what runs, handles only ids, and is the public API."""
