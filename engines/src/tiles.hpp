// Tile geometry, the same as Python's srdeploy/upscale/tiles.py.
#pragma once

#include <algorithm>
#include <vector>

namespace srdeploy {

// One window along one axis, and the part of it that is kept.
struct Span {
  int start, length, keep_from, keep_to;
};

inline int round_up(int value, int multiple) { return (value + multiple - 1) / multiple * multiple; }

// The shortest window that covers `length` in as few tiles as `largest` does.
inline int even_window(int length, int largest, int margin, int multiple) {
  if (length <= largest) return length;
  const int inner = length - 2 * margin, step = largest - 2 * margin;
  const int count = (inner + step - 1) / step;
  return round_up((inner + count - 1) / count + 2 * margin, multiple);
}

// Equal windows, whose edges lie on the frame's edges wherever those are kept.
inline std::vector<Span> spans(int length, int window, int margin) {
  if (window >= length) return {{0, window, 0, length}};
  std::vector<Span> result;
  int kept = 0;
  for (int start = 0; start < length - window; start += window - 2 * margin) {
    result.push_back({start, window, kept, start + window - margin});
    kept = result.back().keep_to;
  }
  result.push_back({length - window, window, kept, length});
  return result;
}

}  // namespace srdeploy
