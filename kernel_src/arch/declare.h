// How a kernel says what it takes from its plan, so that a reader and an editor can see it. In a namespace:
//
//   KD_TYPE(Element, kd::bf16);
//   KD_CONSTANT(kRows, 64);
//   KD_SHARED_BYTES(kRows * sizeof(Element));
//   struct Params { const Element* x; int count; };
//
// The values are examples, which only an editor uses (KD_STANDALONE: see compile_flags.txt). A compile takes
// the plan's, and fails if one is missing or does not fit the example's type. KD_KERNEL, in that namespace,
// holds `Params` against the plan's list: the same names, types and places.
#pragma once

#ifdef KD_STANDALONE
#define KD_CONSTANT(name, ...) constexpr auto name = __VA_ARGS__
#define KD_TYPE(name, ...) using name = __VA_ARGS__
#define KD_SHARED_BYTES(...) static_assert(true)
constexpr int kThreads = 128, kMinBlocks = 1, kSharedBytes = 65536;
#define KD_CHECK_PARAMS

#else
#define KD_CONSTANT(name, ...) \
  constexpr decltype(__VA_ARGS__) name { ::name }
#define KD_TYPE(name, ...) using name = ::name
#define KD_SHARED_BYTES(...) \
  static_assert(::kSharedBytes >= (__VA_ARGS__), "the plan gives too little shared memory")

// The plan's side: `kd_check_params` is generated, and has a KD_CHECK_FIELD for each field.
#define KD_CHECK_PARAMS static_assert(kd_check_params<Params>());
#define KD_CHECK_FIELD(name, offset)                                         \
  static_assert(kd::kSame<decltype(Declared::name), decltype(Params::name)>, \
                "the plan gives `" #name "` another type");                  \
  static_assert(KD_OFFSET(Declared, name) == offset, "the plan has `" #name "` in another place")

// Params may have base classes, for which offsetof works but is not promised to.
#ifdef __CUDACC__
#pragma nv_diag_suppress 1427
#define KD_OFFSET(type, name) __INTADDR__(&((type*)0)->name)
#else
#pragma GCC diagnostic ignored "-Winvalid-offsetof"
#define KD_OFFSET __builtin_offsetof
#endif
#endif
