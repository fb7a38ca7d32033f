// A config's own `score_mod` is generated from its Python, and takes the place of this file.
#include "arch/arch.h"

// NaN where it rests on an index outside a tensor.
template <class P>
KD_DEVICE float score_mod(const P& p, float score, int b, int h, int i, int j) {
  return score;
}
