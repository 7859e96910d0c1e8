// Compiled plans kept between runs.
#pragma once

#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "bundle.hpp"

namespace srdeploy {

inline std::filesystem::path default_cache_folder() {
  if (const char* own = std::getenv("SRDEPLOY_CACHE")) return own;
  if (const char* cache = std::getenv("XDG_CACHE_HOME")) return std::string(cache) + "/srdeploy";
  const char* home = std::getenv("HOME");
  return home ? std::string(home) + "/.cache/srdeploy" : "";
}

// The plan stored under `key`, or else what `build` returns, which is then stored if possible.
// A file starts with its plan's hash, because TensorRT can crash on a damaged plan.
template <class Build>
std::string cached_plan(std::filesystem::path folder, const std::string& key, Build build) {
  constexpr std::size_t kHashLength = 64;
  if (folder.empty()) folder = default_cache_folder();
  if (folder.empty()) return build();
  const auto path = folder / (sha256("format 1 " + key) + ".plan-cache");
  if (const auto stored = read_file(path, 1ull << 33); stored && stored->size() > kHashLength) {
    std::string plan = stored->substr(kHashLength);
    if (stored->compare(0, kHashLength, sha256(plan)) == 0) return plan;
  }
  std::string plan = build();
  const std::string draft = path.string() + "." + std::to_string(getpid());
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  if (std::ofstream(draft, std::ios::binary) << sha256(plan) << plan << std::flush)
    std::filesystem::rename(draft, path, ignored);
  std::filesystem::remove(draft, ignored);
  return plan;
}

}  // namespace srdeploy
