"""From text to tokens and back: tokenizer, chat template, grammars and reply parsers."""
