"""Submits a job through submitit, to SLURM or to this machine, and follows it to its end."""
