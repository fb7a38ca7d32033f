// An example for editors. The file that takes its place is generated from the config's Python functions.
template <class Base>
using WithModTensors = Base;

#define score_mod(p, score, ...) (score)
#define score_mod_slope(...) 1.f
#define mask_mod(...) true
