# Sourced with `extras` set: makes .venv on first use, installs this checkout in it, and enters it.
# It installs again when the native sources, the metadata or the build settings have changed.
# `pins` may hold further requirements, and `spare_archs` what to build for where there is no GPU.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${JAX_EP_VENV:-$root/.venv}
[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
export PATH=$venv/bin:$PATH PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
# Modules are byte-compiled when first imported, which most never are. That has to be kept: without
# it, every process that starts spends seconds on JAX's sources.
unset PYTHONDONTWRITEBYTECODE

if capabilities=$(timeout 60 nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null); then
  driver=$(timeout 60 nvidia-smi --query-gpu=driver_version --format=csv,noheader | sed -n '1s/\..*//p')
  extras+=,cuda$((driver >= 580 ? 13 : 12))
  # Only this machine's GPUs are built for. Those before 8.0 get the xla backend.
  archs=$(awk '$1 >= 8' <<<"$capabilities" | sort -u | paste -sd,)
fi
archs=${archs:-${spare_archs:-}}
if [ -n "$archs" ]; then
  export JAX_EP_CUDA_ARCHS=${JAX_EP_CUDA_ARCHS:-$archs}
else
  export JAX_EP_CUDA=${JAX_EP_CUDA:-off}
fi

# uv is far quicker than pip, but ignores pip's settings. So it is used only if it was put here.
install_packages() {
  if [ -x "$venv/bin/uv" ]; then
    uv pip install --quiet --python "$venv" --reinstall-package jax-ep "$@" >&2
  else
    # Unlike --no-compile, the variable reaches the build's own environment too.
    PIP_COMPILE=false python -m pip install --quiet --disable-pip-version-check "$@" >&2
  fi
}

stamp=$(cd "$root" && {
  echo "${JAX_EP_CUDA:-} ${JAX_EP_CUDA_ARCHS:-} $(command -v nvcc || true)"
  find pyproject.toml CMakeLists.txt cmake csrc xla_ffi -type f | sort | xargs cat
} | cksum)
installed=$(cat "$venv/jax-ep.stamp" 2>/dev/null || true)
read -ra requirements <<<"${pins:-}"
read -ra wishes <<<"${extras//,/ } ${pins:-}"
for wish in "${wishes[@]}"; do [ -e "$venv/jax-ep.$wish" ] || installed=; done
if [ "$installed" != "$stamp" ]; then
  echo "Installing jax-ep[$extras] into $venv" >&2
  install_packages "$root[$extras]" ${requirements[@]+"${requirements[@]}"}
  echo "$stamp" >"$venv/jax-ep.stamp"
  for wish in "${wishes[@]}"; do touch "$venv/jax-ep.$wish"; done
fi
