#!/usr/bin/env bash
# Serve a recipe on the job's nodes. Everything after the script's name goes to `kimi-launch serve`:
#     sbatch --account=A --partition=P --nodes=2 --gpus-per-node=8 slurm/serve.sbatch tep16_b200
#SBATCH --job-name=kimi-launch
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --open-mode=append
exec kimi-launch serve --run-dir "runs/$SLURM_JOB_ID" "$@"
