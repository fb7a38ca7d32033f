// The derivative of a config's own `score_mod` is generated from its Python, and takes the place of this
// file.
#include "arch/arch.h"

template <class P>
KD_DEVICE float score_mod_slope(const P& p, float score, int b, int h, int i, int j) {
  return 1.f;
}
