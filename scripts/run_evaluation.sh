#!/usr/bin/env bash
# `dar evaluate` with the official evaluator's arguments: run_evaluation.sh <MODEL|--all> [TASK|all] [JUDGE] [OPTION...]
set -euo pipefail
repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=$repository/.venv/bin/python
[[ -x $python ]] || python=python3
case ${1:-} in
  -h | --help) echo "Usage: $0 <MODEL|--all> [TASK|all] [JUDGE] [options of dar evaluate]" && exit 0 ;;
  "") echo "Usage: $0 <MODEL|--all> [TASK|all] [JUDGE] [options of dar evaluate]" >&2 && exit 2 ;;
esac
arguments=("$1") && shift
for option in --task --judge; do
  if [[ $# -gt 0 && $1 != -* ]]; then arguments+=("$option" "$1") && shift; fi
done
PYTHONPATH=$repository${PYTHONPATH:+:$PYTHONPATH} exec "$python" -m dar evaluate "${arguments[@]}" "$@"
