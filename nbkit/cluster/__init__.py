"""Run ranks on other machines, over SSH or Slurm."""
