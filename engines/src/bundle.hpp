// A bundle's manifest and files, checked before anything uses them.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "srdeploy/srdeploy.hpp"

namespace srdeploy {

struct Size {
  int width = 0;
  int height = 0;
  std::size_t pixels() const { return static_cast<std::size_t>(width) * height; }
  bool operator==(Size other) const { return width == other.width && height == other.height; }
  Size operator*(int scale) const { return {width * scale, height * scale}; }
  std::string text() const { return std::to_string(width) + "x" + std::to_string(height); }
};

inline std::size_t frame_bytes(Format format, Size size) {
  return format == Format::nv12 ? size.pixels() * 3 / 2 : size.pixels() * 3;
}

struct ReferenceFrame {
  Size size;
  std::string input, expected, truth;
};

// The part of a bundle that serves one pixel format.
struct Bundle {
  Bundle(const std::filesystem::path& folder, Format format);

  // A file's bytes, if they have the hash that the manifest gives.
  std::string read(const std::string& name) const;

  std::filesystem::path folder;
  Format format;
  int scale, size_multiple, min_side, widest, int8_weight_bits;
  std::optional<int> halo;
  std::optional<Size> frozen_size;
  Size usual_size;
  std::string graph;
  std::vector<ReferenceFrame> references;  // RGB ones serve BGR too.
  double max_drop_db, min_agreement_db;
  std::map<std::string, std::string> hashes;
};

std::optional<std::string> read_file(const std::filesystem::path& path, std::uintmax_t max_bytes);
std::string sha256(const std::string& bytes);

}  // namespace srdeploy
