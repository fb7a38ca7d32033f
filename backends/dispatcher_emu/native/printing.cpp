// printf and assert.
#include <stdarg.h>
#include <stdio.h>

#include "emu/cuda.h"
#include "machine.h"

namespace emu {

int print(const char* format, ...) {
  Machine& m = *running;
  va_list arguments;
  va_start(arguments, format);
  m.in_fiber = false;  // An interrupt must not suspend the lane while it holds the stream's lock.
  const int count = vprintf(format, arguments);
  fflush(stdout);
  m.in_fiber = true;
  va_end(arguments);
  return count;
}

void fail_assertion(const char* condition, const char* file, int line) {
  const bool has_dot = file[0] == '.' && file[1] == '/';
  fail(*running, "thread %d fails the assertion at %s:%d: %s", running->lane->id, file + 2 * has_dot, line,
       condition);
}

}  // namespace emu
