"""What the trainer asks of Python: tokenizers, chat templates and rewards."""
