"""Imports models from Hugging Face, and exports them to transformers and CTranslate2."""
