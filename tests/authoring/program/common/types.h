#ifndef TYPES_H
#define TYPES_H
typedef float real;
typedef struct {
  real low, high;
} Range;
enum { kPad = 1, kOther };
#endif
