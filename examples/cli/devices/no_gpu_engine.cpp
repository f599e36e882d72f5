// Takes the place of gpu_engine.cu in a build without CUDA.

#include <stdexcept>

#include "devices/engine.hpp"

namespace cli {

std::unique_ptr<engine> make_gpu_engine(sec::cpu& /*host*/, sec::device /*which*/) {
  throw std::runtime_error(
      "--device cuda: this command was built without CUDA; build it with "
      "-DSECATEUR_ENABLE_CUDA=ON");
}

}  // namespace cli
