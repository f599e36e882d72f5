#include "on_cpu.hpp"

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) {
    return 1;
  }
  benchmark::AddCustomContext("threads", std::to_string(bench::limit_executor().threads()));
  bench::add_pruning_benchmarks();
  bench::add_model_benchmarks();
  bench::add_quantization_benchmarks();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
