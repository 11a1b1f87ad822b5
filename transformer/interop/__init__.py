"""Other toolkits' models, in and out."""
