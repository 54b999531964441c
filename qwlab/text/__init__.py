"""Between text and token ids: the tokenizer, chat templates, streaming and reply parsing. Free of torch."""
