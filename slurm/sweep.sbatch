#!/usr/bin/env bash
# Serve a recipe and measure it at several concurrencies, into runs/JOB/sweep.json and sweep.png.
# Words before `--` go to `kimi-launch serve`, and those after it to `kimi-launch bench`:
#     sbatch --account=A --partition=P --nodes=2 --gpus-per-node=8 slurm/sweep.sbatch tep16_b200 -- --concurrency 1,8
#SBATCH --job-name=kimi-launch-sweep
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --open-mode=append
serve=()
while (($#)) && word=$1 && shift && [[ $word != -- ]]; do serve+=("$word"); done

mkdir -p "runs/$SLURM_JOB_ID"
exec kimi-launch serve --port 0 --run-dir "runs/$SLURM_JOB_ID" "${serve[@]}" -- \
    kimi-launch bench --concurrency 1,4,16 --input-tokens 1024 --output-tokens 256 \
    --output "runs/$SLURM_JOB_ID/sweep.json" "$@"
