// srdeploy-run: a bundle on a PNG, on piped raw frames, or under test.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <iostream>
#include <map>
#include <utility>

#include "png_file.hpp"
#include "srdeploy/srdeploy.hpp"

namespace {

using namespace srdeploy;
using Bytes = std::vector<std::uint8_t>;

constexpr double kBenchSeconds = 3, kMaxOutputPixels = 2e9;
constexpr const char* kUsage = R"(Usage:
  srdeploy-run BUNDLE INPUT.png OUTPUT.png    upscale a picture
  srdeploy-run BUNDLE --verify                check quality against PyTorch; exits 1 past the budget
  srdeploy-run BUNDLE --bench [--size WxH]    time it (default 240x135, or 240x136 for nv12)
  srdeploy-run BUNDLE --pipe --size WxH       raw frames from standard input to standard output
Options:
  --format rgb8|bgr8|nv12    of raw frames (default rgb8)
  --backend NAME             auto (default), tensorrt, openvino or onnxruntime
  --tile N                   the largest tile side
)";

struct Arguments {
  std::vector<std::string> paths;
  std::string mode;
  Options options;
  int width = 0, height = 0;
};

Arguments parse(int count, char** words) {
  const std::map<std::string, Format> formats{
      {"rgb8", Format::rgb8}, {"bgr8", Format::bgr8}, {"nv12", Format::nv12}};
  Arguments a;
  for (int i = 1; i < count; ++i) {
    const std::string word = words[i];
    if (word.rfind("--", 0) != 0) {
      a.paths.push_back(word);
    } else if (a.mode.empty() && (word == "--verify" || word == "--bench" || word == "--pipe")) {
      a.mode = word;
    } else {
      const char* value = i + 1 < count ? words[++i] : "";
      char rest = 0;
      if (word == "--backend") {
        a.options.backend = value;
      } else if (word == "--format" && formats.count(value)) {
        a.options.format = formats.at(value);
      } else if (!(word == "--tile" && std::sscanf(value, "%6d%c", &a.options.tile, &rest) == 1) &&
                 !(word == "--size" && std::sscanf(value, "%5dx%5d%c", &a.width, &a.height, &rest) == 2 &&
                   a.width > 0 && a.height > 0)) {
        throw Error("'" + word + " " + value + "' is not understood. See --help.");
      }
    }
  }
  if (a.paths.size() != (a.mode.empty() ? 3 : 1))
    throw Error("Give BUNDLE INPUT OUTPUT, or BUNDLE with --verify, --bench or --pipe. See --help.");
  if (a.mode.empty() && a.options.format != Format::rgb8)
    throw Error("--format is for raw frames, not for a PNG. Leave it out.");
  if (a.mode == "--pipe" && !a.width) throw Error("Raw frames have no header. Add --size WxH.");
  return a;
}

// A raw input frame and room for its result.
struct Frames {
  Frames(Upscaler& engine, Format format, int w, int h) : upscaler(engine), width(w), height(h) {
    const std::size_t pixels = std::size_t(width) * height, area = engine.scale() * engine.scale();
    if (double(pixels) * area > kMaxOutputPixels)
      throw Error("The result would be past the limit of 2000 megapixels. Use a smaller picture.");
    low.resize(format == Format::nv12 ? pixels * 3 / 2 : pixels * 3);
    high.resize(low.size() * area);
  }
  void run() {
    const int scale = upscaler.scale();
    upscaler.upscale({low.data(), width, height}, {high.data(), width * scale, height * scale});
    if (!upscaler.exact() && !std::exchange(warned, true))
      std::cerr << "Tiling is inexact: the network sees further than a tile's margin.\n";
  }
  Upscaler& upscaler;
  int width, height;
  Bytes low, high;
  bool warned = false;
};

int upscale_png(Upscaler& upscaler, const std::string& input, const std::string& output) {
  std::error_code ignored;
  if (std::filesystem::equivalent(input, output, ignored))
    throw Error("The output would overwrite the input " + input + ". Choose another name.");
  std::string suffix = std::filesystem::path(output).extension();
  std::transform(suffix.begin(), suffix.end(), suffix.begin(), [](unsigned char c) { return std::tolower(c); });
  if (suffix != ".png") throw Error(output + " will be a PNG file. End it in .png.");
  Picture picture = read_png(input);
  Frames frames(upscaler, Format::rgb8, picture.width, picture.height);
  frames.low = std::move(picture.rgb);
  frames.run();
  picture.rgb = std::move(frames.high);
  picture.width *= upscaler.scale();
  picture.height *= upscaler.scale();
  write_png(output, picture);
  return 0;
}

int verify(Upscaler& upscaler) {
  const Verification v = upscaler.verify();
  std::printf("%s: %.3f dB on %d frames, against the reference's %.3f dB. Drop %.4f dB (budget %g), "
              "agreement %.1f dB (at least %.1f).\n",
              v.passed ? "PASS" : "FAIL", v.psnr_db, v.frames, v.reference_psnr_db,
              v.reference_psnr_db - v.psnr_db, v.max_drop_db, v.agreement_db, v.min_agreement_db);
  return v.passed ? 0 : 1;
}

template <class Call>
double milliseconds(Call call) {
  const auto start = std::chrono::steady_clock::now();
  call();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
}

int bench(Frames frames) {
  for (std::size_t i = 0; i < frames.low.size(); ++i) frames.low[i] = i * 2654435761u >> 24;
  for (int i = 0; i < 3; ++i) frames.run();
  std::vector<double> whole, bare;
  for (double spent = 0; spent < kBenchSeconds * 1000 || whole.size() < 5;) {
    whole.push_back(milliseconds([&] { frames.run(); }));
    bare.push_back(milliseconds([&] { frames.upscaler.rerun_runtime(); }));
    spent += whole.back();
  }
  for (auto* times : {&whole, &bare}) std::sort(times->begin(), times->end());
  const std::size_t runs = whole.size();
  const double p50 = whole[runs / 2], runtime = bare[runs / 2];
  std::printf("%dx%d: p50 %.2f ms, p99 %.2f ms, %.1f frames/s over %zu runs. The runtime alone takes "
              "%.2f ms, so the library adds %+.1f%%.\n",
              frames.width, frames.height, p50, whole[runs * 99 / 100], 1000 / p50, runs, runtime,
              100 * (p50 / runtime - 1));
  return 0;
}

int pipe_frames(Frames frames) {
  while (const std::size_t got = std::fread(frames.low.data(), 1, frames.low.size(), stdin)) {
    if (got < frames.low.size())
      throw Error("The input ends " + std::to_string(got) + " bytes into a frame of " +
                  std::to_string(frames.low.size()) + ". Check --size and --format.");
    frames.run();
    if (!std::fwrite(frames.high.data(), frames.high.size(), 1, stdout) || std::fflush(stdout))
      throw Error("Standard output cannot be written. Check the program that reads it.");
  }
  return 0;
}

}  // namespace

int main(int count, char** words) try {
  const auto asks_help = [](const std::string& word) { return word == "--help" || word == "-h"; };
  if (count == 1 || std::any_of(words + 1, words + count, asks_help)) {
    std::cout << kUsage;
    return count == 1 ? 2 : 0;
  }
  const Arguments a = parse(count, words);
  Upscaler upscaler(a.paths[0], a.options);
  std::cerr << "Backend: " << upscaler.backend() << "\n";
  if (a.mode.empty()) return upscale_png(upscaler, a.paths[1], a.paths[2]);
  if (a.mode == "--verify") return verify(upscaler);
  const int usual_height = a.options.format == Format::nv12 ? 136 : 135;
  Frames frames(upscaler, a.options.format, a.width ? a.width : 240, a.width ? a.height : usual_height);
  return a.mode == "--bench" ? bench(std::move(frames)) : pipe_frames(std::move(frames));
} catch (const std::exception& error) {
  std::cerr << "Error: " << error.what() << "\n";
  return 2;
}
