#!/usr/bin/env bash
# Builds pyrep offline on a GPU machine, checks the CUDA kernels, and times them, in under 10 minutes.
#
# Usage: bench/gpu_check.sh FOLDER
# Needs torch, nvcc, compute-sanitizer, CMake, ninja, scikit-build-core, pybind11, pytest, hypothesis, torch-geometric,
# and pyrep's own dependencies, but no emulator. Python 3.12 is enough. Installs nothing outside a temporary folder.
# Every step runs, even after a failure.
set -uo pipefail
mkdir -p "${1:?usage: bench/gpu_check.sh FOLDER}"
out=$(cd "$1" && pwd)
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
: >"$out/summary.txt"

# step LOG SECONDS NAME COMMAND...
step() {
  local log=$out/$1.log limit=$2 name=$3 start=$SECONDS verdict=ok
  shift 3
  echo "== $name" >>"$log"
  timeout "$limit" "$@" >>"$log" 2>&1 || verdict="FAILED with status $?, see $log"
  echo "$name: $verdict ($((SECONDS - start)) s)" | tee -a "$out/summary.txt"
  [ "$verdict" = ok ]
}

# Without this, tests that need a GPU would skip, and seem to pass.
arch=$("$python" -c 'import torch; print("%d%d" % torch.cuda.get_device_capability())') || exit
PYREP_CUDA=ON PYREP_CUDA_ARCHS=$arch step build 90 build \
  "$python" -m pip install --no-index --no-deps --ignore-requires-python --no-build-isolation --target "$site" . || exit
step build 30 doctor "$python" -m pyrep.doctor

# These share the GPU, so they run side by side, and finish before anything is timed.
pytest=("$python" -m pytest -q --tb=short -p no:cacheprovider)
step tests 170 "op tests" "${pytest[@]}" tests/ops -k cuda --ignore tests/ops/test_cuda_streams.py &
step streams 170 "side stream and graph capture" "${pytest[@]}" tests/ops/test_cuda_streams.py &
step graphs 170 "graph replay against eager updates" "${pytest[@]}" \
  tests/run/test_graphs.py tests/cswm/test_model.py -k cuda &
for tool in memcheck racecheck synccheck; do
  cases="cuda and test_matches_the_reference"
  # With no features `edge_messages` runs only torch's kernels, and racecheck crashes on those.
  [ "$tool" = racecheck ] && cases+=" and not 2-3-0-8"
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 step "$tool" 170 "$tool" \
    compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kns=pyrep \
    "${pytest[@]}" tests/ops/test_values.py -k "$cases" &
done
wait

bench=("$python" -m bench --device cuda --seconds 0.1)
step bench 130 "op benchmarks" "${bench[@]}" hinge_loss cosine_loss ema_update edge_messages \
  --skip "pyrep compiled" "factored compiled" geometric --out "$out"
step bench 55 "C-SWM update" "${bench[@]}" cswm_update --shape shapes --out "$out/cswm"
step bench 110 "MPR and CARE updates" "${bench[@]}" mpr_update care_update --out "$out/agents"
! grep -q FAILED "$out/summary.txt"
