"""Small pieces that every layer uses: records, the worker thread, warnings, files and text. No torch."""
