"""Proving that a script resumes exactly, by killing it."""
