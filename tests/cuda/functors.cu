// Uses every view and functor in device code. Compiling is the test; nothing here is launched.

#include <secateur/secateur.hpp>

namespace sec = secateur;
namespace detail = secateur::detail;

template <class T>
using view = sec::tensor_view<T, sec::device>;

template <class T>
__global__ void score_elements(view<T> weight, sec::any_view<sec::device> gradient,
                               sec::mask_view<sec::device> kept, sec::tiling units,
                               view<double> out) {
  const std::int64_t i = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const view<const T> read_only = weight;
  if (i >= read_only.size() || !kept[i]) {
    return;
  }
  const detail::real_of<T> w = read_only[i];
  const auto g = static_cast<detail::real_of<T>>(gradient[i]);
  const double sum = detail::magnitude{}(w) + detail::unchanged{}(w) +
                     detail::square_root{}(detail::square{}(w)) + detail::taylor_change{}(w, g) +
                     detail::taylor_magnitude{}(w, g) + detail::taylor_term{}(w, g);
  out[units.unit_of(i)] = detail::from_key(detail::to_key(sum)) + detail::to_key(weight[i]);
  weight(i / weight.extent(1), i % weight.extent(1)) = static_cast<T>(sum);
}

__global__ void combine_words(sec::mask_view<sec::device> a,
                              sec::writable_mask_view<sec::device> b) {
  const std::int64_t i = threadIdx.x;
  const std::uint64_t x = detail::same_bits{}(a.word(i));
  const std::uint64_t y = detail::flipped_bits{}(b.word(i));
  b.words()[i] = detail::both_bits{}(x, y) + detail::either_bit{}(x, y) +
                 detail::constant_bits{x}() + detail::set_bit_count{}(i, x) +
                 detail::words_differ{}(i, x, y) + detail::word_hash{}(i, x);
}

template <class T>
void launch(T* data, double* scores, std::uint64_t* words) {
  const sec::tensor_view weight{sec::device{}, data, {8, 8}};
  const sec::writable_mask_view bits{sec::device{}, words, 8, weight.shape()};
  score_elements<<<1, 64>>>(weight, sec::any_view{weight}, bits,
                            sec::tiling(weight.shape(), sec::channels{0}),
                            sec::tensor_view{sec::device{}, scores, {8}});
  combine_words<<<1, 1>>>(bits, bits);
}

template void launch(sec::half*, double*, std::uint64_t*);
template void launch(sec::bfloat16*, double*, std::uint64_t*);
template void launch(float*, double*, std::uint64_t*);
template void launch(double*, double*, std::uint64_t*);

struct own_functor {
  SECATEUR_HD float operator()(float weight, float gradient) const { return weight - gradient; }
};

/// The CPU back end must also build in a file that nvcc compiles.
std::int64_t prune_on_the_host(sec::cpu& ex, sec::tensor_view<sec::bfloat16> w) {
  sec::mask bits = sec::allocate(ex, sec::level{w}, sec::n_of_m{2, 4});
  sec::tighten(ex, sec::score{own_functor{}, w, w}, sec::per_row{0.6}, bits);
  sec::taylor_accumulator sums{ex, w.shape(), sec::channels{0}};
  sums.update(ex, w, w);
  sec::tighten(ex, sec::taylor_fo{sums}, sec::sparsity{0.1}, bits);
  sec::tighten(ex, sec::fpgm{w}, sec::sparsity{0.2}, bits);
  sec::apply(ex, bits, w);
  return sec::count_kept(ex, bits);
}
