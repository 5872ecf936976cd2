// Side operands whose dtype is known only at launch. They are a small part of a kernel's traffic,
// and a template parameter for each would multiply its instances.
#pragma once

#include "packs.cuh"

namespace tp {

// dtype_codes.py has the same numbers. It refuses any dtype that the reader below does not handle,
// so each reader's last case needs no test, which would stand in the kernels' inner loops.
using DTypeCode = int64;
enum : DTypeCode {
  kBool,
  kUint8,
  kUint16,
  kUint32,
  kUint64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBfloat16,
  kFloat32,
  kFloat64
};

// Calls `use` with a value of the float type that `dtype` names.
template <class Use>
TP_DEVICE auto with_float(DTypeCode dtype, Use use) {
  if (dtype == kFloat32) return use(float{});
  if (dtype == kBfloat16) return use(bfloat16{});
  if (dtype == kFloat16) return use(float16{});
  return use(double{});  // kFloat64
}

template <class F>
TP_DEVICE F read_float(const void* base, DTypeCode dtype, int64 at) {
  return with_float(
      dtype, [&](auto type) { return convert<F>(static_cast<const decltype(type)*>(base)[at]); });
}

template <class F>
TP_DEVICE void write_float(void* base, DTypeCode dtype, int64 at, F value) {
  with_float(dtype, [&](auto type) {
    static_cast<decltype(type)*>(base)[at] = convert<decltype(type)>(value);
  });
}

// Extended by its own sign, so that one unsigned comparison judges an index of any dtype.
TP_DEVICE uint64 read_integer(const void* base, DTypeCode dtype, int64 at) {
  switch (dtype) {
    case kUint8: return static_cast<const uint8*>(base)[at];
    case kUint16: return static_cast<const uint16*>(base)[at];
    case kUint32: return static_cast<const uint32*>(base)[at];
    case kInt8: return static_cast<const int8*>(base)[at];
    case kInt16: return static_cast<const int16*>(base)[at];
    case kInt32: return static_cast<const int32*>(base)[at];
  }
  return static_cast<const uint64*>(base)[at];  // kUint64 and kInt64
}

}  // namespace tp
