#include "core/payload.h"

#include <tvm/ffi/error.h>

#include <cstdint>

namespace relax_blas {
namespace {

constexpr std::string_view kMagic = "RELAXBLS";

uint64_t Fnv1a(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  return hash;
}

// From version 3 on it covers the version, which a flipped bit could turn into an older one.
uint64_t Checksum(std::string_view body, uint64_t version) {
  return version < 3 ? Fnv1a(body) : Fnv1a(body) ^ version;
}

std::string LittleEndian(uint64_t number) {
  std::string bytes;
  for (int shift = 0; shift < 64; shift += 8) bytes += static_cast<char>(number >> shift);
  return bytes;
}

void Require(bool condition, const char* fault) {
  if (!condition) {
    TVM_FFI_THROW(ValueError) << "The relax_blas module is damaged: " << fault
                              << ". Export the library again.";
  }
}

std::string_view Take(std::string_view& rest, uint64_t count) {
  Require(count <= rest.size(), "it is cut short");
  std::string_view taken = rest.substr(0, count);
  rest.remove_prefix(count);
  return taken;
}

uint64_t TakeNumber(std::string_view& rest) {
  std::string_view bytes = Take(rest, 8);
  uint64_t number = 0;
  for (int i = 7; i >= 0; --i) number = number << 8 | static_cast<unsigned char>(bytes[i]);
  return number;
}

}  // namespace

std::string PackPayload(const Payload& payload) {
  std::string body;
  for (const std::string& section : payload.sections)
    body += LittleEndian(section.size()) + section;
  return std::string(kMagic) + LittleEndian(payload.format) +
         LittleEndian(Checksum(body, payload.format)) + body;
}

Payload UnpackPayload(std::string_view bytes) {
  Require(Take(bytes, kMagic.size()) == kMagic, "its signature is wrong");
  const uint64_t version = TakeNumber(bytes);
  Require(version > 0, "its format version is zero");
  if (version > kFormatVersion) {
    TVM_FFI_THROW(ValueError) << "The relax_blas module has format version " << version
                              << ", and this release reads up to " << kFormatVersion
                              << ". Upgrade relax_blas; if it is current, the file is damaged.";
  }
  const uint64_t checksum = TakeNumber(bytes);
  Require(checksum == Checksum(bytes, version), "its checksum does not match");
  std::vector<std::string> sections;
  do {
    const uint64_t length = TakeNumber(bytes);
    sections.emplace_back(Take(bytes, length));
  } while (!bytes.empty());
  return {static_cast<int>(version), std::move(sections)};
}

}  // namespace relax_blas
