"""What the tests share: real processes, real TensorBoard servers and a real SLURM."""
