// The readers of older payloads. Each translates a header of its format into the next format's.
#pragma once

#include "core/json.h"

namespace relax_blas::formats {

using Object = ffi::json::Object;

Object FromFormat1(Object header);
Object FromFormat2(Object header);

inline Object Upgraded(Object header, int format) {
  if (format <= 1) header = FromFormat1(header);
  if (format <= 2) header = FromFormat2(header);
  return header;
}

}  // namespace relax_blas::formats
