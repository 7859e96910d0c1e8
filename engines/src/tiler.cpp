#include "tiler.hpp"

#include <cmath>

namespace srdeploy {
namespace {

// In a window's widest tensor: 1 GB of floats. TensorRT's own limit is 2^31.
constexpr double kWindowElements = 1 << 28, kMostElements = 2147483647.0;
constexpr int kMaxWindowWidth = 1920, kMaxFrameSide = 1 << 16, kInexactMargin = 32;
// A tile that was asked for gets its whole halo around it, up to this or its own size.
constexpr int kMaxCheapHalo = 128;

// Rows of `cell`-byte pixels, each standing for `step` pixels of the frame in both directions.
template <class Byte>
struct Plane {
  Byte* data;
  std::size_t pitch;
  int cell, step;
  Byte* at(int y, int x) const { return data + y / step * pitch + std::size_t(x / step) * cell; }
};

template <class Byte>
Plane<Byte> plane(Format format, const BasicFrame<Byte>& frame, int index) {
  if (format != Format::nv12) return {frame.data, frame.pitch, 3, 1};
  if (index == 0) return {frame.data, frame.pitch, 1, 1};
  return {frame.chroma, frame.chroma_pitch, 2, 2};
}

template <class Byte>
BasicFrame<Byte> filled_in(Format format, BasicFrame<Byte> frame) {
  const bool nv12 = format == Format::nv12;
  const std::size_t row = std::size_t(frame.width) * (nv12 ? 1 : 3);
  if (!frame.pitch) frame.pitch = row;
  if (!frame.chroma_pitch) frame.chroma_pitch = frame.pitch;
  if (!frame.data || frame.pitch < row || (nv12 && frame.chroma_pitch < row))
    throw Error("A frame has no data, or a pitch below its row of " + std::to_string(row) +
                " bytes. Give the pitch in bytes, or 0 for none.");
  if (nv12 && !frame.chroma) frame.chroma = frame.data + frame.pitch * frame.height;
  return frame;
}

template <class Byte>
void copy(Stage& stage, Plane<std::uint8_t> to, int to_y, int to_x, Plane<Byte> from, int from_y,
          int from_x, Size size) {
  stage.copy(to.at(to_y, to_x), to.pitch, from.at(from_y, from_x), from.pitch,
             std::size_t(size.width / to.step) * to.cell, size.height / to.step);
}

}  // namespace

std::pair<Input, Output> checked_frames(const Bundle& bundle, Input input, Output output) {
  const Size low{input.width, input.height}, high{output.width, output.height};
  const int multiple = bundle.format == Format::nv12 ? 2 : 1;
  for (const int side : {low.width, low.height})
    if (side < 1 || side > kMaxFrameSide || side % multiple)
      throw Error("The input is " + low.text() + ", but each side must be from 1 to " +
                  std::to_string(kMaxFrameSide) + ", and even for NV12. Crop it.");
  if (!(high == low * bundle.scale))
    throw Error("The output is " + high.text() + ", but " + (low * bundle.scale).text() +
                " is needed. Size it with scale().");
  return {filled_in(bundle.format, input), filled_in(bundle.format, output)};
}

Tiler::Tiler(const Bundle& bundle, int tile) : bundle_(bundle), tile_(tile) {
  const int multiple = bundle.size_multiple, least = std::max(bundle.min_side, 2 * multiple);
  const int most = static_cast<int>(std::sqrt(kMostElements / bundle.widest));
  if (tile && (bundle.frozen_size || tile < least || tile > most))
    throw Error("Tile " + std::to_string(tile) + " was asked for, but this bundle takes " +
                (bundle.frozen_size ? "only " + bundle.frozen_size->text()
                                    : std::to_string(least) + " to " + std::to_string(most)) +
                ". Leave the tile at 0.");
  const bool cheap = bundle.halo && *bundle.halo <= std::max(tile, kMaxCheapHalo);
  const int asked = std::min(most, tile + 2 * round_up(cheap ? *bundle.halo : kInexactMargin, multiple));
  // Windows are 16:9 like most frames, and hold the size that the engine was built for.
  const int wide = std::min<int>(kMaxWindowWidth, std::sqrt(kWindowElements / bundle.widest * 16 / 9));
  const auto side = [&](int planned, int usual) {
    const int wanted = tile ? asked / multiple * multiple : std::max(planned, usual);
    return round_up(std::max(least, wanted), multiple);
  };
  largest_ = bundle.frozen_size.value_or(
      Size{side(wide, bundle.usual_size.width), side(wide * 9 / 16, bundle.usual_size.height)});
}

Size Tiler::plan(Size frame) {
  const int multiple = bundle_.size_multiple;
  const Size padded{round_up(std::max(frame.width, bundle_.min_side), multiple),
                    round_up(std::max(frame.height, bundle_.min_side), multiple)};
  int cut = kMaxFrameSide * 4;
  if (padded.width > largest_.width) cut = largest_.width;
  if (padded.height > largest_.height) cut = std::min(cut, largest_.height);
  int margin = round_up(bundle_.halo.value_or(0), multiple);
  // Exactness is given up when it costs nine times the work.
  const bool wasteful = tile_ ? margin > std::max(tile_, kMaxCheapHalo) : 3 * margin > cut;
  exact_ = cut > kMaxFrameSide || (bundle_.halo && !wasteful && 2 * margin < cut);
  if (!exact_) margin = std::min(kInexactMargin, cut / 4) / multiple * multiple;
  const Size window = bundle_.frozen_size.value_or(
      Size{even_window(padded.width, largest_.width, margin, multiple),
           even_window(padded.height, largest_.height, margin, multiple)});
  exact_ = exact_ && window.width <= padded.width && window.height <= padded.height;
  columns_ = spans(padded.width, window.width, margin);
  rows_ = spans(padded.height, window.height, margin);
  return window;
}

void Tiler::run(Stage& stage, const Input& input, const Output& output) const {
  const Format format = bundle_.format;
  const int scale = bundle_.scale, planes = format == Format::nv12 ? 2 : 1;
  const Size window{columns_[0].length, rows_[0].length};
  const Output low = filled_in(format, Output{stage.input, window.width, window.height});
  const Input high =
      filled_in(format, Input{stage.output, window.width * scale, window.height * scale});
  for (const Span& row : rows_) {
    for (const Span& column : columns_) {
      const Size kept{std::min(column.keep_to, input.width) - column.keep_from,
                      std::min(row.keep_to, input.height) - row.keep_from};
      if (kept.width <= 0 || kept.height <= 0) continue;
      const Size real{std::min(window.width, input.width - column.start),
                      std::min(window.height, input.height - row.start)};
      for (int index = 0; index < planes; ++index) {
        const auto to = plane(format, low, index);
        copy(stage, to, 0, 0, plane(format, input, index), row.start, column.start, real);
        // Past the frame's edge, its last column and row are repeated.
        for (int x = real.width; x < window.width; x += to.step)
          copy(stage, to, 0, x, to, 0, real.width - 1, {to.step, real.height});
        for (int y = real.height; y < window.height; y += to.step)
          copy(stage, to, y, 0, to, real.height - 1, 0, {window.width, to.step});
      }
      stage.run();
      for (int index = 0; index < planes; ++index)
        copy(stage, plane(format, output, index), row.keep_from * scale, column.keep_from * scale,
             plane(format, high, index), (row.keep_from - row.start) * scale,
             (column.keep_from - column.start) * scale, kept * scale);
    }
  }
}

}  // namespace srdeploy
