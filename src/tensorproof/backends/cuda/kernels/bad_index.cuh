// The flag that a bad index raises. bad_index.py reads it with the next result.
#pragma once

#include "dtype_codes.cuh"

namespace tp {

struct BadIndex {
  uint64 user;  // zero until a bad index is met
  uint64 value, size, is_signed;
};

struct IndexChecker {
  BadIndex* record;
  uint64 user;

  // The first thread to meet a bad index claims the record, so its fields belong together.
  TP_DEVICE bool accepts(uint64 index, int64 size, bool is_signed) const {
    if (index < uint64(size)) return true;
    if (atomicCAS(&record->user, uint64(0), user) == 0) {
      record->value = index;
      record->size = size;
      record->is_signed = is_signed;
    }
    return false;
  }
};

TP_DEVICE bool is_signed(DTypeCode integer) { return integer >= kInt8; }

}  // namespace tp
