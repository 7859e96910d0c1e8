// Upscales frames with a bundle that `srdeploy bundle` wrote.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>

#pragma GCC visibility push(default)
namespace srdeploy {

// Says what was found, what was needed and what to do.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

enum class Format { rgb8, bgr8, nv12 };

// A view of someone else's pixels.
template <class Byte>
struct BasicFrame {
  Byte* data = nullptr;
  int width = 0;
  int height = 0;
  std::size_t pitch = 0;         // Bytes from one row to the next. 0: no padding.
  Byte* chroma = nullptr;        // NV12 only. Null: straight after the luma rows.
  std::size_t chroma_pitch = 0;  // 0: the same as `pitch`.
};
using Input = BasicFrame<const std::uint8_t>;
using Output = BasicFrame<std::uint8_t>;

struct Options {
  Format format = Format::rgb8;
  std::string backend = "auto";  // Or "tensorrt", "openvino", "onnxruntime".
  int tile = 0;                  // The largest tile side, without its margin. 0: as memory needs.
  std::string cache_folder;      // For TensorRT plans. Empty: the user's cache folder.
};

struct Verification {
  bool passed;
  int frames;
  double psnr_db;            // Luma, against the ground truth.
  double reference_psnr_db;  // The same for the stored PyTorch outputs.
  double agreement_db;       // Against those outputs.
  double max_drop_db;
  double min_agreement_db;
};

// One thread at a time. The first frame of a new size sets things up; later ones allocate nothing.
class Upscaler {
 public:
  explicit Upscaler(const std::string& bundle, const Options& options = {});
  Upscaler(Upscaler&&) noexcept;
  Upscaler& operator=(Upscaler&&) noexcept;
  ~Upscaler();

  int scale() const;
  const std::string& backend() const;

  // `output` is scale() times the size of `input`, and does not overlap it.
  void upscale(const Input& input, const Output& output);

  // TensorRT only: frames in device memory. The work is queued on `cuda_stream` and not awaited.
  // Use one stream at a time, since calls share their buffers.
  void upscale_on_device(const Input& input, const Output& output, void* cuda_stream);

  // False if the last frame was tiled with a margin narrower than the network can see.
  bool exact() const;

  // Runs the bundle's reference frames through upscale().
  Verification verify();

  // Repeats only the runtime's share of the last upscale(), to tell its time from the library's.
  void rerun_runtime();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace srdeploy
#pragma GCC visibility pop
