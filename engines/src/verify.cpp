#include "verify.hpp"

#include <algorithm>
#include <cmath>

namespace srdeploy {
namespace {

using Bytes = std::vector<std::uint8_t>;

Bytes read_frame(const Bundle& bundle, const std::string& name, Size size) {
  const std::string bytes = bundle.read(name);
  if (bytes.size() != frame_bytes(bundle.format, size) || size.width < 3 || size.height < 3)
    throw Error(name + " is not the " + size.text() + " frame that the manifest says. Make the "
                "bundle anew.");
  Bytes frame(bytes.begin(), bytes.end());
  if (bundle.format == Format::bgr8)
    for (std::size_t i = 0; i < frame.size(); i += 3) std::swap(frame[i], frame[i + 2]);
  return frame;
}

double psnr(double squared_levels, double count) {
  return -10 * std::log10(std::max(squared_levels / count / (255 * 255), 1e-10));
}

double luma_psnr(const Bundle& bundle, const Bytes& a, const Bytes& b, Size size) {
  const int border = bundle.scale, red = bundle.format == Format::bgr8 ? 2 : 0;
  const auto error = [&](std::size_t i) { return double(a[i]) - b[i]; };
  double total = 0, count = 0;
  for (int y = border; y < size.height - border; ++y) {
    for (int x = border; x < size.width - border; ++x, ++count) {
      const std::size_t i = std::size_t(y) * size.width + x;
      const double luma = bundle.format == Format::nv12
                              ? error(i)
                              : (65.481 * error(3 * i + red) + 128.553 * error(3 * i + 1) +
                                 24.966 * error(3 * i + 2 - red)) / 255;
      total += luma * luma;
    }
  }
  return psnr(total, count);
}

}  // namespace

Verification verify_bundle(Upscaler& upscaler, const Bundle& bundle) {
  const int frames = static_cast<int>(bundle.references.size());
  if (!frames) throw Error("The bundle has no reference frames. Make it anew.");
  Verification result{false, frames, 0, 0, 0, bundle.max_drop_db, bundle.min_agreement_db};
  for (const ReferenceFrame& frame : bundle.references) {
    const Size large = frame.size * bundle.scale;
    const Bytes input = read_frame(bundle, frame.input, frame.size);
    const Bytes expected = read_frame(bundle, frame.expected, large);
    const Bytes truth = read_frame(bundle, frame.truth, large);
    Bytes output(truth.size());
    upscaler.upscale({input.data(), frame.size.width, frame.size.height},
                     {output.data(), large.width, large.height});
    double total = 0;
    for (std::size_t i = 0; i < output.size(); ++i) total += std::pow(output[i] - expected[i], 2);
    result.agreement_db += psnr(total, output.size()) / frames;
    result.psnr_db += luma_psnr(bundle, output, truth, large) / frames;
    result.reference_psnr_db += luma_psnr(bundle, expected, truth, large) / frames;
  }
  const double drop_db = std::round((result.reference_psnr_db - result.psnr_db) * 1e4) / 1e4;
  result.passed = drop_db <= result.max_drop_db && result.agreement_db >= result.min_agreement_db;
  return result;
}

}  // namespace srdeploy
