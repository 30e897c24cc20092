#!/usr/bin/env bash
#SBATCH --job-name=kimi-launch
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=40
#SBATCH --mem=135360M
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --account=lab
#SBATCH --partition=gpus
#SBATCH --qos=high
#SBATCH --time=90
set -e
cd /home/user
run_folder=/home/user/runs/"$SLURM_JOB_ID"
mkdir -p "$run_folder"
cat >"$run_folder/submitted.yaml" <<'RECIPE'
model: moonshotai/Kimi-K3
cluster:
  gpu: b200
tensor_parallel_size: 16
max_batch_size: 32
max_num_tokens: 8192
max_seq_len: 131072
server:
  port: 0
slurm:
  account: lab
  partition: gpus
  qos: high
  time: '90'
RECIPE
exec /usr/bin/python3 -P -m kimi_launch serve "$run_folder/submitted.yaml" --run-dir "$run_folder" -- true --limit 2
