// Everything a portable kernel needs. Each translation unit starts with this header; the kernel's
// constants and its `Params` struct follow, generated from the plan.
#pragma once

#include "arch/target.h"
#include "arch/types.h"
#include "arch/convert.h"
#include "arch/math.h"
#include "arch/threads.h"
#include "arch/wave.h"
#include "arch/memory.h"
