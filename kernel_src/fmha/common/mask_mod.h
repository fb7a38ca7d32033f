// A config's own `mask_mod` is generated from its Python, and takes the place of this file.
#pragma once

#include "arch/arch.h"

template <class P>
KD_DEVICE bool mask_mod(const P& p, int b, int h, int i, int j) {
  return true;
}

// Whether the answer rests on an index outside a tensor.
template <class P>
KD_DEVICE bool mask_mod_fault(const P& p, int b, int h, int i, int j) {
  return false;
}
