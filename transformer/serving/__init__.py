"""Serves a model over HTTP, with the APIs of LibreTranslate and OpenAI."""
