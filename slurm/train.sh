#!/usr/bin/env bash
# sbatch [SBATCH FLAGS] slurm/train.sh [TRAINER] [FLAGS]
# sbatch [SBATCH FLAGS] slurm/train.sh SCRIPT.py [FLAGS] [-- ITS OWN FLAGS]
#
#   sbatch slurm/train.sh
#   sbatch -N2 --gpus-per-node=4 --cpus-per-gpu=4 --mem-per-gpu=32G -t 12:00:00 \
#       slurm/train.sh biggan --preset imagenet-128 --data DIR
#
# Resources come from sbatch's own flags. The job starts its ranks again after a failure, and
# requeues itself on the time warning and on preemption; see docs/slurm.md.
#
#SBATCH --job-name=anyrank
#SBATCH --signal=TERM@60
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
set -euo pipefail

# Slurm runs a copy of this file, but remembers where the original is.
script=${BASH_SOURCE[0]}
if [[ -n ${SLURM_JOB_ID:-} ]]; then
    original=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=\(.*\.sh\)\( .*\)\?$/\1/p' | head -n 1) || true
    [[ -f $original ]] && script=$original
fi
checkout=$(cd "$(dirname "$script")/.." && pwd)
[[ -f $checkout/launch/job.py ]] || checkout=$PWD
if [[ -f $checkout/launch/job.py ]]; then
    export PYTHONPATH=$checkout${PYTHONPATH:+:$PYTHONPATH}
fi

# A command, such as a container's, is for the ranks: this script needs srun and scontrol.
if [[ ${ANYRANK_PYTHON:-} == *" "* && ! -f $ANYRANK_PYTHON ]]; then
    export ANYRANK_RANK_PYTHON=$ANYRANK_PYTHON
    unset ANYRANK_PYTHON
fi
if [[ -n ${ANYRANK_PYTHON:-} ]]; then
    candidates=("$ANYRANK_PYTHON")
else
    candidates=(${VIRTUAL_ENV:+"$VIRTUAL_ENV/bin/python"} "$checkout/.venv/bin/python" python3 python)
fi
probe='import importlib.util, sys, launch.job; sys.exit(not importlib.util.find_spec("torch"))'
[[ -z ${ANYRANK_RANK_PYTHON:-} ]] || probe='import launch.job'
for python in "${candidates[@]}"; do
    if "$python" -c "$probe" 2>/dev/null; then
        exec "$python" -m launch.job "$@"
    fi
done
echo "Refused: none of these has anyrank and torch: ${candidates[*]}" >&2
for name in common launch trainers; do
    if [[ $PWD != "$checkout" || ! -f launch/job.py ]] && [[ -f $name/__init__.py || -f $name.py ]]; then
        echo "Your own '$name' in $PWD hides anyrank's: rename it, or submit from another folder." >&2
    fi
done
echo "Run 'make install' in the checkout, activate your environment before sbatch, or set ANYRANK_PYTHON." >&2
exit 2
