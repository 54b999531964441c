"""Between text and token ids: the tokenizer, chat templates, images, grammars and reply parsing. Free of torch."""
