// Cuts a frame into windows, runs each, and puts the kept parts together.
#pragma once

#include "session.hpp"
#include "tiles.hpp"

namespace srdeploy {

class Tiler {
 public:
  Tiler(const Bundle& bundle, int tile);

  Size largest_window() const { return largest_; }
  bool exact() const { return exact_; }
  std::size_t windows() const { return rows_.size() * columns_.size(); }

  // Plans for frames of this size, and returns the size of their windows.
  Size plan(Size frame);
  void run(Stage& stage, const Input& input, const Output& output) const;

 private:
  const Bundle& bundle_;
  Size largest_;
  int tile_;
  bool exact_ = true;
  std::vector<Span> rows_, columns_;
};

// Throws unless the frames fit each other, and returns them with every default filled in.
std::pair<Input, Output> checked_frames(const Bundle& bundle, Input input, Output output);

}  // namespace srdeploy
