"""llama.cpp's files, as the metadata, tokenizer and stored matrices that any other checkpoint has."""
