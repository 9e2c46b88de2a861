"""Attention in Hugging Face's models. Nothing here imports `transformers` before the program does."""
