"""Corpora, tokenizers, and the token streams made from them."""
