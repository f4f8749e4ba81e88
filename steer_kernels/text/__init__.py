"""Between texts and token ids: chat templates, tokenisation, the token that is read, and decoding."""
