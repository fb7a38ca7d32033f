// As mask_mod.h: what the config's `mask_mod` can give for ranges of queries and keys.
#include "tile/bounds.h"

template <class Params>
KD_DEVICE kd::Bounds<bool> mask_bounds(const Params& p, int b, int h, kd::Bounds<int> i, kd::Bounds<int> j) {
  return {true, true};
}
template <class Params>
KD_DEVICE kd::Bounds<bool> fault_bounds(const Params& p, int b, int h, kd::Bounds<int> i, kd::Bounds<int> j) {
  return {false, false};
}
