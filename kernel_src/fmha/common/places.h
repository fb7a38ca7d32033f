// The order of the work items, which `Operands.add_sections` gives.
#pragma once

#include "arch/arch.h"

namespace kd::fmha {

// A head, counted through the whole batch, and how many of its tiles come before this one.
struct Place {
  int head, step;
};

// Heads come in sections that fit the L2 cache together. Those of a section take each step side by side.
template <class Params>
KD_DEVICE Place place_of(const Params& p, int index) {
  const int section = p.section_items.divide(index);
  const int within = index - section * p.section_items.value;
  const Divisor heads = section < p.whole_sections ? p.section_heads : p.last_section_heads;
  const int step = heads.divide(within);
  return {section * p.section_heads.value + within - step * heads.value, step};
}

}  // namespace kd::fmha
