# shellcheck shell=bash
# Sourced by the scripts named run: installs what is missing, and builds.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cores=$(getconf _NPROCESSORS_ONLN)
# Compilers touch gigabytes, and with huge pages spend less time in page faults.
huge_pages=glibc.malloc.hugetlb=1

has_header() {
  local prefixes=${CMAKE_PREFIX_PATH:-/usr}
  echo "#if !__has_include(<$1>)"$'\n#error\n#endif' |
    CPATH=${prefixes//://include:}/include "${CXX:-c++}" -E -xc++ - &>/dev/null
}

# Takes pairs of a Debian package and the program or header that shows it is there.
need() {
  local missing=()
  while (($#)); do
    case $2 in
      /*) compgen -G "$2" >/dev/null ;;
      *.h | *.hpp) has_header "$2" ;;
      *) command -v "$2" >/dev/null ;;
    esac || missing+=("$1")
    shift 2
  done
  ((${#missing[@]})) || return 0
  if ! command -v apt-get >/dev/null; then
    echo "Please install these (the names are Debian's) and run again: ${missing[*]}" >&2
    exit 1
  fi
  echo "Installing ${missing[*]}" >&2
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
  ((EUID == 0)) || apt=(sudo "${apt[@]}")
  "${apt[@]}" update
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null
}

need_build_tools() {
  need g++ "${CXX:-c++}" cmake cmake ninja-build ninja \
    nlohmann-json3-dev nlohmann/json.hpp libcli11-dev CLI/CLI.hpp
}

need_linear_algebra() {
  need libopenblas-dev '/usr/lib/*/libopenblas.so' liblapacke-dev lapacke.h \
    libeigen3-dev /usr/include/eigen3/Eigen/Core
}

# Uses the libraries that `tests/gpu/run kit` has downloaded, if it has.
use_kit() {
  local kit=$root/build/kit
  [ -d "$kit" ] || return 0
  export CMAKE_PREFIX_PATH=$kit/usr:${CMAKE_PREFIX_PATH:-/usr} PYTHONPATH=$kit/python${PYTHONPATH:+:$PYTHONPATH}
}

# A new build is for this machine's GPU, or without one for sm_90.
need_cuda() {
  if ! command -v nvcc >/dev/null; then
    echo "nvcc is not on the path; install the CUDA Toolkit 12.4 or later" >&2
    exit 1
  fi
  if nvidia-smi -L &>/dev/null; then
    export CUDAARCHS=${CUDAARCHS:-native}
  fi
}

# Takes a preset, and options for ctest.
run_tests() {
  ctest --test-dir "$root/build/$1" --output-on-failure --no-tests=error -j "$cores" "${@:2}"
}

# Takes a preset, and optionally targets. When CI is set, warnings are errors.
build() {
  local preset=$1 strict=OFF
  shift
  [ -z "${CI:-}" ] || strict=ON
  cmake -S "$root" --preset "$preset" --log-level=WARNING \
    -DCMAKE_COMPILE_WARNING_AS_ERROR=$strict >/dev/null
  GLIBC_TUNABLES=$huge_pages cmake --build "$root/build/$preset" --parallel "$cores" ${1:+--target "$@"}
}

# Takes a folder, and the arguments of `micromamba create` for what it should hold.
need_from_conda_forge() {
  [ "$(cat "$1/packages.txt" 2>/dev/null)" != "${*:2}" ] || return 0
  rm -rf "$1"
  micromamba create -y -q -p "$1" -c conda-forge "${@:2}"
  echo "${*:2}" >"$1/packages.txt"
}

# Sets $frameworks to a folder in build/ with DLPack, CCCL and ggml, which is part of llama.cpp. The
# tests link only two of its libraries, and those need none of its dependencies.
need_frameworks() {
  frameworks=$root/build/frameworks
  need_from_conda_forge "$frameworks" --no-deps dlpack=1.3 cccl=3.2 'llama.cpp=9222=cpu_*'
}

# Exports $LLAMA_CPP, a folder in build/ with the programs of llama.cpp.
need_llama_cpp() {
  need_from_conda_forge "$root/build/llama" 'llama.cpp=9222=cpu_*'
  export LLAMA_CPP=$root/build/llama/bin
}

# Sets $python to an environment in build/ with the peers and the Python linters. conda-forge's
# PyTorch for CPUs is a small download; without micromamba, PyPI's serves.
need_python() {
  local prefix=$root/build/python
  python=$prefix/bin/python
  cmp -s "$root/.ci/requirements.txt" "$prefix/requirements.txt" && return 0
  rm -rf "$prefix"
  if command -v micromamba >/dev/null; then
    micromamba create -y -q -p "$prefix" -c conda-forge python=3.12 pip 'pytorch-cpu=2.13' \
      'torchvision=0.28=cpu*' numpy
  else
    need python3 python3
    python3 -c 'import ensurepip' 2>/dev/null || need python3-venv /no/ensurepip
    python3 -m venv "$prefix"
  fi
  "$python" -m pip install -q --root-user-action=ignore --no-compile -r "$root/.ci/requirements.txt"
  cp "$root/.ci/requirements.txt" "$prefix"
}

# Takes a model's name on huggingface.co and one of its files, and sets $folder to their download.
fetch() {
  folder=${XDG_CACHE_HOME:-$HOME/.cache}/secateur/$1
  [ -f "$folder/$2" ] && return 0
  need curl curl ca-certificates '/etc/ssl/cert*'
  echo "Downloading $1/$2" >&2
  curl --fail --location --retry 2 --no-progress-meter --create-dirs --output "$folder/$2.part" \
    "https://huggingface.co/$1/resolve/main/$2" && mv "$folder/$2.part" "$folder/$2"
}

# Lets $python import this checkout's Python package, built for the CPU.
need_package() {
  need_build_tools
  need_python
  echo "Building the Python package" >&2
  "$python" -m pip install -q --root-user-action=ignore --no-deps --no-build-isolation --upgrade \
    --target "$root/build/package" -C cmake.define.SECATEUR_ENABLE_CUDA=OFF \
    -C cmake.define.SECATEUR_BUILD_COMMAND=OFF \
    -C build-dir="$root/build/package-build" "$root/examples/pytorch"
  export PYTHONPATH=$root/build/package
}

# Sets $fashion_mnist to a folder with the four files of the data set, unpacked.
need_fashion_mnist() {
  local packed=/usr/share/datasets/fashion-mnist file name
  need dataset-fashion-mnist $packed/train-images-idx3-ubyte.gz
  fashion_mnist=$root/build/fashion-mnist
  mkdir -p "$fashion_mnist"
  for file in "$packed"/*.gz; do
    name=$fashion_mnist/$(basename "$file" .gz)
    [ -f "$name" ] || { gzip -dc "$file" >"$name.part" && mv "$name.part" "$name"; }
  done
}
