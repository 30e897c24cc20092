#!/usr/bin/env bash
# Serve a recipe and score it on GSM8K with lm-eval. Kimi K3's published score is about 96.5.
# Words before `--` go to `kimi-launch serve`, and those after it to lm-eval:
#     sbatch --account=A --partition=P --nodes=2 --gpus-per-node=8 slurm/gsm8k.sbatch tep16_b200 -- --limit 200
#SBATCH --job-name=kimi-launch-gsm8k
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --open-mode=append
command -v lm_eval >/dev/null || { echo "lm_eval is not on PATH; pip install 'lm-eval[api]'" >&2; exit 1; }

serve=()
while (($#)) && word=$1 && shift && [[ $word != -- ]]; do serve+=("$word"); done
# lm-eval would add a second --tasks to the first.
[[ " $* " =~ \ (--tasks|-t)[\ =] ]] || set -- --tasks gsm8k "$@"

# The server's address is known only once it is ready, so an inner shell reads it.
exec kimi-launch serve --port 0 --run-dir "runs/$SLURM_JOB_ID" "${serve[@]}" -- \
    bash -c 'exec lm_eval run --model_args "base_url=$OPENAI_BASE_URL/chat/completions" "$@"' lm_eval \
    --model local-chat-completions --model_args num_concurrent=16,max_gen_toks=8192,timeout=3600 \
    --apply_chat_template --output_path "runs/$SLURM_JOB_ID/results.json" "$@"
