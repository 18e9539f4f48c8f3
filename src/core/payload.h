// The stored form of a module; docs/deployment.md specifies it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace relax_blas {

// What this release writes. It reads every version up to it.
constexpr int kFormatVersion = 3;

struct Payload {
  int format;
  // The first is the header in JSON, and the others are kernel binaries.
  std::vector<std::string> sections;
};

std::string PackPayload(const Payload& payload);
Payload UnpackPayload(std::string_view bytes);

}  // namespace relax_blas
