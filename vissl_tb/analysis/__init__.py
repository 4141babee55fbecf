"""Reading logs back. Nothing here imports torch."""
