"""Tests whether a training script resumes exactly, by killing it and comparing its curves."""
