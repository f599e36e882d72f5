# shellcheck shell=bash
# Sourced by the examples that train or measure real models.

# shellcheck source=.ci/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../.ci/setup.sh"

# Lets $python import this checkout's Python package, built for the CPU.
need_package() {
  need_build_tools
  need_python
  echo "Building the Python package" >&2
  "$python" -m pip install -q --root-user-action=ignore --no-deps --no-build-isolation --upgrade \
    --target "$root/build/package" -C cmake.define.SECATEUR_ENABLE_CUDA=OFF \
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
