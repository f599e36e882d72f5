// With MIX defined, this must fail to compile, with one error that says why.

#include <secateur/secateur.hpp>

namespace sec = secateur;

#ifdef MIX
using space = sec::device;
#else
using space = sec::host;
#endif

sec::mask<sec::host> prune(sec::cpu& ex, const sec::tensor_view<float, space>& weight) {
  return sec::allocate(ex, sec::level{weight}, sec::sparsity{0.5});
}
