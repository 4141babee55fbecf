"""A log on disk: what it means, and how one attempt adds to it."""
