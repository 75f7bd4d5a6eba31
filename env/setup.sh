# Makes and enters the conda-forge environments that the files in this folder describe.
# Sourced by ./run, which sets $root.

fetch_micromamba() {
  local platform=linux-64 target=$root/.env/micromamba
  local url=https://github.com/mamba-org/micromamba-releases/releases/download/2.3.3-0/micromamba-$platform
  if curl -fsSL --connect-timeout 15 -o "$target.part" "$url" 2>/dev/null ||
    wget -q --timeout 15 --tries 1 -O "$target.part" "$url" 2>/dev/null; then
    chmod +x "$target.part" && mv "$target.part" "$target" && echo "$target"
  else
    echo "Could not fetch micromamba: download $url and put it on PATH as micromamba." >&2
    return 1
  fi
}

find_installer() {
  type -P micromamba || type -P mamba || type -P conda || type -P "${MAMBA_EXE:-}" ||
    type -P "${CONDA_EXE:-}" || type -P "$root/.env/micromamba" || fetch_micromamba
}

has_gpu() { nvidia-smi -L 2>/dev/null | grep '^GPU' >/dev/null; }

# The newest CUDA that the driver can run, such as 12.4. Prints nothing if there is no driver.
driver_cuda() {
  echo "${CONDA_OVERRIDE_CUDA:-$(nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9.]*\).*/\1/p')}"
}

# Whether the environment in $1 has CUDA 13 and the driver is older. That happens to one that was
# made on a login node.
too_new_for_driver() {
  compgen -G "$1/conda-meta/cuda-version-13*" >/dev/null && [[ $(driver_cuda) == 1[0-2].* ]]
}

# Makes .env/NAME from env/NAME.yml, unless it is there and was made from the same file.
make_environment() {
  local file=$root/env/$1.yml prefix=$root/.env/$1 installer
  if [ ! -f "$file" ]; then
    echo "There is no $file. Set LOCKSTEP_ENV to cpu or cuda." >&2
    exit 2
  fi
  mkdir -p "$root/.env"
  (
    flock 9
    # An environment holds its own path in many files, so one that has moved is made again.
    recipe=$(echo "$prefix" && cat "$file")
    if [ "$recipe" = "$(grep -sv '^with ' "$prefix/.made-from")" ] && ! too_new_for_driver "$prefix"; then
      exit 0
    fi
    installer=$(find_installer)
    [ -n "${quiet:-}" ] || echo "Making $prefix with ${installer##*/}. This happens once." >&2
    rm -rf "$prefix"
    driver=$(driver_cuda)
    export CONDA_OVERRIDE_CUDA=${driver:-13.0}
    # Installers take turns, because two at once damage the packages in the cache that they share.
    if ! CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true flock "$root/.env/installer.lock" \
      "$installer" env create --prefix "$prefix" --file "$file" >"$prefix.log" 2>&1; then
      tail -n 20 "$prefix.log" >&2
      echo "Could not make the environment. The whole log is in $prefix.log." >&2
      exit 1
    fi
    # A build folder is configured afresh when this file changes, so it names the LibTorch too.
    printf '%s\nwith %s\n' "$recipe" "$(basename "$prefix"/conda-meta/libtorch-*)" >"$prefix/.made-from"
  ) 9>"$prefix.lock"
}

enter_environment() {
  make_environment "$1"
  export CONDA_PREFIX=$root/.env/$1
  export PATH=$CONDA_PREFIX/bin:$PATH
  export CMAKE_PREFIX_PATH=$CONDA_PREFIX${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
  export CC=$CONDA_PREFIX/bin/clang CXX=$CONDA_PREFIX/bin/clang++ CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja}
  if [ -x "$CONDA_PREFIX/bin/nvcc" ]; then
    export CUDACXX=$CONDA_PREFIX/bin/nvcc CUDAHOSTCXX=$CONDA_PREFIX/bin/x86_64-conda-linux-gnu-g++
    export CMAKE_PREFIX_PATH=$CMAKE_PREFIX_PATH:$CONDA_PREFIX/targets/x86_64-linux
    # A cluster's nodes rarely have the GPU of the machine that builds. This is every generation
    # from the T4 on, and PTX for later ones.
    export TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-7.5 8.0 9.0 10.0 12.0+PTX}
  fi
  # Open MPI refuses root, and more ranks than cores, unless it is told.
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  export PRTE_MCA_rmaps_default_mapping_policy=${PRTE_MCA_rmaps_default_mapping_policy:-:oversubscribe}
}
