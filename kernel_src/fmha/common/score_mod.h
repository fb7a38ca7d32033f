// A config's own `score_mod` is generated from its Python, and takes the place of this file.
#include "arch/arch.h"

KD_DEVICE float score_mod(float score, int b, int h, int i, int j) { return score; }
