// A config's own `mask_mod` is generated from its Python, and takes the place of this file.
#include "arch/arch.h"

KD_DEVICE bool mask_mod(int b, int h, int i, int j) { return true; }
