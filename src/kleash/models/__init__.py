"""Finding, loading, adapting and exporting Hugging Face models. Private."""
