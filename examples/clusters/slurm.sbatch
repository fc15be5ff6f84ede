#!/bin/bash
# sbatch --gpus-per-node 8 examples/clusters/slurm.sbatch train.py
#SBATCH --nodes 2
#SBATCH --ntasks-per-node 1
#SBATCH --exclusive
#SBATCH --requeue
# Three minutes before the time limit, SIGTERM has the ranks save their state.
#SBATCH --signal TERM@180

# One launcher a node. They find one another through SLURM, and each starts a rank for each GPU.
srun isotrain launch --layout zero=3 --max-restarts 3 "$@"
