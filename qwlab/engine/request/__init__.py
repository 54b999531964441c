"""The way in: a prompt and its options become a checked `Request`."""
