// The derivative of a config's own `score_mod` is generated from its Python, and takes the place of this
// file.
#include "arch/arch.h"

KD_DEVICE float score_mod_slope(float score, int b, int h, int i, int j) { return 1.f; }
