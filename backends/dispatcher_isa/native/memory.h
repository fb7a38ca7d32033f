// Loads, stores and atomics. The sources are an address, its scalar base, the data, and one more: a second
// piece of data, what an atomic compares with, or a buffer's scalar offset.
#pragma once

#include "operands.h"
#include "races.h"
#include "waits.h"

namespace isa {

// The upper words of flat addresses in LDS and scratch memory. abi.py has them too.
constexpr u32 kLdsAperture = 0x10000000, kScratchAperture = 0x20000000;

inline const Region* region_of(Machine& m, u64 address, u32 bytes, bool writes) {
  const auto holds = [&](const Region& r) {
    return address >= r.first && address < r.end && bytes <= r.end - address && (r.is_writable || !writes);
  };
  if (holds(m.last_region)) return &m.last_region;
  for (u32 i = 0; i < m.job.region_count; ++i) {
    if (holds(m.job.regions[i])) return &(m.last_region = m.job.regions[i]);
  }
  return nullptr;
}

// Compilers widen a scalar load to the end of its aligned 16 bytes. What lies beyond the buffer is poison.
inline void load_scalars(Machine& m, Wave& wave, const Step& step) {
  const u64 address = scalar(wave, step.sources[0]) + scalar(wave, step.sources[1]) + step.numbers[0];
  const Region* region = region_of(m, address, step.bytes, false);
  if (!region) region = region_of(m, address, 1, false);
  if (!region || address + step.bytes > (region->end + 15) / 16 * 16)
    return fail(m, wave, kOutsideBuffers, 0, address);
  if (address % min<u32>(step.bytes, 4)) return fail(m, wave, kMisaligned, 0, address);
  const Operand& result = step.results[0];
  u32* target = wave.scalars + result.index;
  poison(target, step.bytes);
  memcpy(target, reinterpret_cast<void*>(address), min<u64>(step.bytes, region->end - address));
  if (step.bytes < 4)
    *target =
        step.flags & kSigned ? field<i32>(*target, 0, 8 * step.bytes) : field(*target, 0, 8 * step.bytes);
  await_later(wave, result, kScalarQueue);
}

// Where each lane's bytes are on the host. Null is outside a buffer resource: it reads zero, and takes no
// write.
struct Places {
  u8* at[kLanes];
  u64 in_lds;
};

inline void locate(Machine& m, Wave& wave, const Step& step, i32 offset, Places& places) {
  const Operand& operand = step.sources[0];
  const u32* rows = operand.words ? wave.vector(operand) : nullptr;
  const u64 base = scalar(wave, step.sources[1]);
  Row lds_addresses;
  places.in_lds = 0;
  FOR_EACH_LANE(lane, wave.exec()) {
    const u64 own = (!rows ? 0 : operand.words > 1 ? get<u64>(rows, lane) : rows[lane]) + offset;
    u64 address = base + own;
    Space space = step.space;
    if (space == kFlat) {
      space = address >> 32 == kLdsAperture ? kLds : address >> 32 == kScratchAperture ? kScratch : kGlobal;
    } else if (space == kBuffer) {
      const u32* resource = wave.scalars + step.sources[1].index;
      const u64 start = (base & 0xffffffffffff) + scalar(wave, step.sources[3]);
      // A swizzled resource is gfx90a's scratch memory, whose scalar offsets count the bytes of a whole wave.
      space = resource[1] >> 31 ? kScratch : kGlobal;
      address = space == kScratch ? start / wave.size + own : start + u32(own);
      if (space == kGlobal && u64(u32(own)) + step.bytes > resource[2]) {
        places.at[lane] = nullptr;
        continue;
      }
    }
    if (space != kGlobal) address = u32(address);
    if (step.kind == kAtomic && address % step.bytes) return fail(m, wave, kMisaligned, lane, address);
    if (space == kLds) {
      if (address + step.bytes > m.job.lds_bytes) return fail(m, wave, kOutsideLds, lane, address);
      places.at[lane] = m.lds + address;
      places.in_lds |= u64(1) << lane;
      lds_addresses[lane] = address;
    } else if (space == kScratch) {
      if (address + step.bytes > m.job.scratch_bytes) return fail(m, wave, kOutsideScratch, lane, address);
      places.at[lane] = wave.scratch + lane * m.job.scratch_bytes + address;
    } else {
      if (!region_of(m, address, step.bytes, step.kind != kLoad && step.kind != kLoadToLds))
        return fail(m, wave, kOutsideBuffers, lane, address);
      places.at[lane] = reinterpret_cast<u8*>(address);
    }
  }
  if (places.in_lds) touch_lds(m, wave, places.in_lds, lds_addresses);
}

inline void load(Wave& wave, const Step& step, const Places& places, u32 piece) {
  const Operand& result = step.results[0];
  const u32 words = step.bytes / 4;
  if (words) {
    u32* rows = wave.vector(result) + piece * words * kLanes;
    FOR_EACH_LANE(lane, wave.exec()) {
      const u8* place = places.at[lane];
      for (u32 i = 0; i < words; ++i) {
        u32 word = 0;
        if (place) memcpy(&word, place + 4 * i, 4);
        rows[i * kLanes + lane] = word;
      }
    }
    return;
  }
  Rows values;
  FOR_EACH_LANE(lane, wave.exec()) {
    const u8* place = places.at[lane];
    const u32 value = !place ? 0 : step.bytes == 1 ? place[0] : place[0] | place[1] << 8;
    values.words[lane] = step.flags & kSigned ? field<i32>(value, 0, 8 * step.bytes) : value;
  }
  write(wave, result, values.words, wave.size, wave.exec());
}

// Sixteen lanes have read 4 x 16 halves, row after row. Lane l of them receives column l.
inline void transpose(Wave& wave, const Step& step, const Places& places) {
  u32* rows = wave.vector(step.results[0]);
  for (u32 lane = 0; lane < kLanes; ++lane) {
    for (u32 row = 0; row < 4; ++row) {
      u8* half = reinterpret_cast<u8*>(rows + row / 2 * kLanes + lane) + row % 2 * 2;
      memcpy(half, places.at[lane / 16 * 16 + row * 4 + lane % 16 / 4] + lane % 4 * 2, 2);
    }
  }
}

inline void store(Wave& wave, const Step& step, const Places& places, u32 piece) {
  Rows spare;
  const u32* rows = read(wave, step.sources[2 + piece], wave.size, spare);
  FOR_EACH_LANE(lane, wave.exec()) {
    u8* place = places.at[lane];
    if (!place) continue;
    for (u32 i = 0; i < step.bytes / 4u; ++i) memcpy(place + 4 * i, rows + i * kLanes + lane, 4);
    for (u32 i = 0; i < step.bytes % 4u; ++i) place[i] = rows[lane] >> 8 * i;
  }
}

// Lane after lane, since several may share an address.
inline void update(Wave& wave, const Step& step, const Places& places) {
  Rows spare[2], old = {}, results[3];
  const u32* data = read(wave, step.sources[2], wave.size, spare[0]);
  const u32* compared = read(wave, step.sources[3], wave.size, spare[1]);
  FOR_EACH_LANE(lane, wave.exec()) {
    u32* place = reinterpret_cast<u32*>(places.at[lane]);
    for (u32 i = 0; i < step.bytes / 4u; ++i) old.words[i * kLanes + lane] = place[i];
    kFunctions[step.function](wave, wave.size, old.words, data, compared, nullptr, results->words);
    for (u32 i = 0; i < step.bytes / 4u; ++i) place[i] = results->words[i * kLanes + lane];
  }
  if (step.results[0].words) write(wave, step.results[0], old.words, wave.size, wave.exec());
}

inline void run_memory(Machine& m, Wave& wave, const Step& step) {
  issue(wave, step);
  if (step.space == kScalar) return load_scalars(m, wave, step);
  // All addresses are taken before any register is written.
  Places places[2];
  const u32 pieces = step.flags & kTwoPieces ? 2 : 1;
  for (u32 piece = 0; piece < pieces; ++piece) locate(m, wave, step, step.numbers[piece], places[piece]);
  const bool transposes = step.flags & kPermuted && wave.exec();
  if (transposes && ~wave.exec()) fail(m, wave, kPartialMatrix, __builtin_ctzll(~wave.exec()));
  if (m.fault.problem) return;
  for (u32 piece = 0; piece < pieces; ++piece) {
    if (step.kind == kLoad)
      transposes ? transpose(wave, step, places[0]) : load(wave, step, places[piece], piece);
    if (step.kind == kStore) store(wave, step, places[piece], piece);
    if (step.kind == kAtomic) update(wave, step, places[piece]);
  }
  if (wave.exec()) await_later(wave, step.results[0], places->in_lds ? kLdsQueue : kVectorQueue);
}

// The instruction's offset counts in both memories.
inline void load_to_lds(Machine& m, Wave& wave, const Step& step) {
  issue(wave, step);
  Places places;
  locate(m, wave, step, step.numbers[0], places);
  DirectLoad& load = wave.direct[wave.direct_loads++ % Wave::kRemembered];
  load.ticket = wave.issued[kVectorQueue], load.step = wave.step, load.lanes = wave.exec();
  FOR_EACH_LANE(lane, load.lanes) {
    const u32 address = load.addresses[lane] = wave.scalars[kM0] + step.numbers[0] + lane * step.bytes;
    if (u64(address) + step.bytes > m.job.lds_bytes) return fail(m, wave, kOutsideLds, lane, address);
    if (address % 4) return fail(m, wave, kMisaligned, lane, address);
    load.sources[lane] = places.at[lane];
    poison(m.lds + address, step.bytes);
  }
  expect_untouched(m, wave, load, m.writes), expect_untouched(m, wave, load, m.reads);
  mark(m, wave, load);
}

inline void land_loads(Machine& m, Wave& wave) {
  for (; wave.landed < wave.direct_loads; ++wave.landed) {
    const DirectLoad& load = wave.direct[wave.landed % Wave::kRemembered];
    if (load.ticket > wave.finished[kVectorQueue]) return;
    FOR_EACH_LANE(lane, load.lanes)
    memcpy(m.lds + load.addresses[lane], load.sources[lane], m.job.steps[load.step].bytes);
  }
}

}  // namespace isa
