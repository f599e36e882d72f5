// With MIX set to 1, 2 or 3, this must fail to compile, with one error that says why.

#include <secateur/gpu.cuh>

#ifndef MIX
#define MIX 0
#endif

namespace sec = secateur;

template <int Mix, class Right, class Wrong>
using space = std::conditional_t<Mix == MIX, Wrong, Right>;

auto prune(sec::cpu& ex, const sec::tensor_view<float, space<1, sec::host, sec::device>>& weight) {
  return sec::allocate(ex, sec::level{weight}, sec::sparsity{0.5});
}

void apply(sec::gpu& ex, const sec::mask<space<2, sec::device, sec::host>>& bits,
           const sec::tensor_view<float, sec::device>& weight) {
  sec::apply(ex, bits, weight);
}

auto keep_all(sec::gpu& ex) { return sec::mask<space<3, sec::device, sec::host>>(ex, {4}); }
