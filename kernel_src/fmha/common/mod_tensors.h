// Where a config's functions read tensors, a generated file takes the place of this one, and adds their
// params.
#pragma once

constexpr bool kModsRead = false;

template <class Base>
using WithModTensors = Base;
