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
  setup: 'true'
  container:
    image: kimi.sqsh
RECIPE
unset SLURM_GPUS SLURM_CPUS_PER_GPU SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK SRUN_CPUS_PER_TASK  # or srun would read them as a step's own request
inside=(
    --ntasks-per-node=1 --overlap --whole --cpu-bind=none --export=ALL --mpi=none --container-image=kimi.sqsh
    --container-mounts=/home/user:/home/user,"$run_folder:$run_folder"
    --container-workdir=/home/user bash -ec $'true\nexec kimi-launch "$@"' bash
)
srun --nodes=1 --ntasks=1 --exclude="$SLURMD_NODENAME" "${inside[@]}" join "$run_folder" &
trap : TERM  # the server gets its own, and drains; srun would answer one by killing it
srun --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" "${inside[@]}" serve "$run_folder/submitted.yaml" --run-dir "$run_folder" --nodes-started
