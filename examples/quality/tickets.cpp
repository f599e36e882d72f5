// Lottery tickets (Frankle and Carbin, 2019) with libtorch: LeNet-300-100 on Fashion-MNIST.
// Takes the folder of the unpacked data set and the epochs of each training, and prints CSV.

#include <torch/data/datasets/mnist.h>
#include <torch/nn/init.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/utils.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <exception>

#include <secateur/adapters/libtorch.hpp>
#include <secateur/model.hpp>

namespace {

namespace sec = secateur;
namespace nn = torch::nn;
using data_set = torch::data::datasets::MNIST;  // Fashion-MNIST has the same files

constexpr int seeds = 3;
constexpr int rounds = 16;
constexpr double kept_each_round = 0.8;
constexpr std::int64_t batch_size = 128;
constexpr double learning_rate = 2e-3;

struct lenet {
  lenet() {
    for (const auto& parameter : layers->named_parameters()) {
      const at::Tensor& values = parameter.value();
      values.dim() == 2 ? nn::init::xavier_normal_(values) : nn::init::zeros_(values);
      views.add(parameter.key(), values);
    }
  }

  nn::Sequential layers{nn::Linear(784, 300), nn::ReLU(), nn::Linear(300, 100), nn::ReLU(),
                        nn::Linear(100, 10)};
  sec::model views;
};

/// With a new optimizer, whose rate falls to 0 so that the last step is a fair one to judge by.
void train(sec::cpu& ex, sec::pruner& pruner, lenet& net, const data_set& data, int epochs) {
  const at::Tensor images = data.images().flatten(1);
  const std::int64_t batches = images.size(0) / batch_size;
  const std::int64_t steps = epochs * batches;
  torch::optim::Adam adam(net.layers->parameters());
  at::Tensor order;
  for (std::int64_t step = 0; step < steps; ++step) {
    if (step % batches == 0) {
      order = at::randperm(images.size(0), at::kLong);
    }
    const at::Tensor batch = order.narrow(0, step % batches * batch_size, batch_size);
    adam.param_groups()[0].options().set_lr(learning_rate * static_cast<double>(steps - step) /
                                            static_cast<double>(steps));
    adam.zero_grad();
    at::cross_entropy_loss(net.layers->forward(images.index_select(0, batch)),
                           data.targets().index_select(0, batch))
        .backward();
    adam.step();
    pruner.apply(ex, net.views);
  }
}

double accuracy(lenet& net, const data_set& data) {
  const torch::NoGradGuard no_gradients;
  const at::Tensor guesses = net.layers->forward(data.images().flatten(1)).argmax(1);
  return guesses.eq(data.targets()).to(at::kDouble).mean().item<double>();
}

void play(int seed, const data_set& training, const data_set& test, int epochs) {
  torch::manual_seed(seed);
  sec::cpu ex{sec::libtorch::threads()};
  lenet ticket;
  lenet control;
  const sec::recipe recipe{
      .rules = {{.budget = sec::global{1 - std::pow(kept_each_round, rounds)}}},
      .schedule = sec::schedule::rounds(sec::curve::lottery, rounds)};
  sec::pruner pruner{ex, ticket.views, recipe};
  pruner.set_rewind_point(ex, ticket.views);
  const auto print = [&](double kept, lenet& other) {
    std::printf("%d,%.6f,%.4f,%.4f\n", seed, kept, accuracy(ticket, test), accuracy(other, test));
    std::fflush(stdout);
  };
  train(ex, pruner, ticket, training, epochs);
  print(1, ticket);

  const auto train_both = [&](const sec::round_report& round) {
    train(ex, pruner, ticket, training, epochs);
    // The same masks, over weights that are drawn afresh.
    pruner.reinitialize(ex, control.views, std::int64_t{seed} * rounds + round.step);
    train(ex, pruner, control, training, epochs);
    print(1 - static_cast<double>(round.pruned) / static_cast<double>(round.weights), control);
  };
  sec::run_rounds(ex, pruner, ticket.views, {.fine_tune = train_both}, {.rewind = true});
}

}  // namespace

int main(int count, char** arguments) try {
  const int epochs = count == 3 ? std::atoi(arguments[2]) : 0;
  if (epochs < 1) {
    std::fputs("usage: tickets FOLDER EPOCHS\n", stderr);
    return 2;
  }
  // Adam's moments for units that are cut off would decay into slow subnormal numbers.
  at::globalContext().setFlushDenormal(true);
  const data_set training(arguments[1], data_set::Mode::kTrain);
  const data_set test(arguments[1], data_set::Mode::kTest);
  std::puts("seed,kept,rewound,reinitialized");
  for (int seed = 1; seed <= seeds; ++seed) {
    play(seed, training, test, epochs);
  }
} catch (const std::exception& failure) {
  std::fprintf(stderr, "%s\n", failure.what());
  return 1;
}
