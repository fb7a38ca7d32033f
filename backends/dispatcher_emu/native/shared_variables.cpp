// `__shared__` variables. Each gets its place behind the launch's shared memory when a lane first reaches it.
#include <string.h>

#include "emu/cuda.h"
#include "sanitizer.h"

namespace emu {
namespace {

// The least that lies between two variables, so that an index just beyond one does not reach the next.
constexpr int kGap = 256;

}  // namespace

void* shared_variable(const void* key, const char* name, int bytes, int limit) {
  Machine& m = *running;
  CudaState& state = m.cuda;
  for (int i = 0; i < state.variable_count; ++i) {
    if (state.variables[i].key == key) return m.shared + state.variables[i].offset;
  }
  const int end = m.job.shared_bytes, offset = (end + 2 * kGap - 1) & -kGap;
  if (!state.variable_count) state.dynamic_bytes = end;
  if (m.job.shared_limit - state.dynamic_bytes < limit) limit = m.job.shared_limit - state.dynamic_bytes;
  if ((state.static_bytes += bytes) > limit) {
    report(m, kOutOfBounds, m.lane->id, site_of(m, KD_CALLER), 0,
           "declares %s, with which the __shared__ variables take %d bytes; this architecture leaves them %d",
           name, state.static_bytes, limit);
  }
  if (state.variable_count == kMaxVariables)
    fail(m, "the emulator takes %d __shared__ variables at most", kMaxVariables);
  state.variables[state.variable_count++] = {key, name, offset, bytes};
  m.job.shared_bytes = offset + bytes;
  for (int rank = 0; rank < m.job.cluster; ++rank) {
    memset(shared_of(m, rank) + end, kPoison, m.job.shared_bytes - end);
    if (m.sanitizer) memset(m.sanitizer->shadow[rank] + end, 0, (m.job.shared_bytes - end) * sizeof(Shadow));
  }
  return m.shared + offset;
}

Region shared_region_near(const Machine& m, uintptr_t address) {
  const uintptr_t base = reinterpret_cast<uintptr_t>(m.shared);
  const CudaState& state = m.cuda;
  for (int i = state.variable_count - 1; i >= 0; --i) {
    const SharedVariable& variable = state.variables[i];
    if (address + kGap / 2 >= base + variable.offset)
      return {base + variable.offset, base + variable.offset + variable.bytes, variable.name};
  }
  return {base, base + (state.variable_count ? state.dynamic_bytes : m.job.shared_bytes), "shared memory"};
}

}  // namespace emu
