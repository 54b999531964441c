"""One module for each API. Its `Body` turns a request into a `Query`, and its `Answer` turns pieces into its JSON."""
