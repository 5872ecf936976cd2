"""Text to ids and back: tokenizers, chat templates and conversations."""
