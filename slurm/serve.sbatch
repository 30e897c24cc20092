#!/usr/bin/env bash
# Serve a recipe that fits one node. Everything after the script's name goes to `kimi-launch serve`:
#     sbatch --gpus-per-node=8 slurm/serve.sbatch tep8_b300
#SBATCH --job-name=kimi-launch
#SBATCH --nodes=1
#SBATCH --exclusive
#SBATCH --mem=0
exec kimi-launch serve --run-dir "runs/$SLURM_JOB_ID" "$@"
