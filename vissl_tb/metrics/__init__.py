"""Numbers: flattening, merging across ranks, histograms, speed, memory and activations."""
