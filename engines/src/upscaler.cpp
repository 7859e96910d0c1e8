#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "tiler.hpp"
#include "verify.hpp"

namespace srdeploy {
namespace {

constexpr bool kTensorRt = SRDEPLOY_TENSORRT, kOpenVino = SRDEPLOY_OPENVINO,
               kOnnxRuntime = SRDEPLOY_ONNXRUNTIME;

std::string choose_backend(const std::string& wanted) {
  if (wanted != "auto") return wanted;
#if SRDEPLOY_TENSORRT
  if (cuda_device_present()) return "tensorrt";
#endif
  return kOpenVino ? "openvino" : kOnnxRuntime ? "onnxruntime" : "tensorrt";
}

// x86 CPUs without VNNI add pairs of INT8 products in 16 bits, which 8-bit weights overflow.
void require_exact_int8(const Bundle& bundle) {
#if defined(__x86_64__)
  unsigned a = 0, b = 0, c = 0, d = 0;
  const bool avx_vnni = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1u << 4);
  if (bundle.int8_weight_bits == 8 && !avx_vnni && !__builtin_cpu_supports("avx512vnni"))
    throw Error("The bundle has 8-bit weights, which overflow on this CPU because it has no VNNI. "
                "Build the engine on such a CPU, which gives it 7-bit ones, or use FP32.");
#else
  (void)bundle;
#endif
}

// The runtimes throw types of their own.
template <class Call>
void translated(const std::string& backend, Call call) {
  try {
    call();
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    throw Error(backend + " failed: " + error.what() + " Check the bundle, or try another backend.");
  }
}

}  // namespace

struct Upscaler::State {
  State(const std::string& folder, const Options& options)
      : bundle(folder, options.format),
        tiler(bundle, options.tile),
        backend(choose_backend(options.backend)) {
    if (backend != "tensorrt") require_exact_int8(bundle);
    translated(backend, [&] {
#if SRDEPLOY_TENSORRT
      if (backend == "tensorrt")
        session = open_tensorrt(bundle, tiler.largest_window(), options.cache_folder);
#endif
#if SRDEPLOY_OPENVINO
      if (backend == "openvino") session = open_openvino(bundle);
#endif
#if SRDEPLOY_ONNXRUNTIME
      if (backend == "onnxruntime") session = open_onnxruntime(bundle);
#endif
    });
    if (!session)
      throw Error("This build has no backend '" + backend + "'. Choose from: auto" +
                  (kTensorRt ? ", tensorrt" : "") + (kOpenVino ? ", openvino" : "") +
                  (kOnnxRuntime ? ", onnxruntime" : "") + ".");
  }

  void upscale(Stage& stage, const Input& given_input, const Output& given_output) {
    const auto frames = checked_frames(bundle, given_input, given_output);
    const Size size{given_input.width, given_input.height};
    translated(backend, [&] {
      if (!(size == planned)) {
        planned = {};
        if (const Size wanted = tiler.plan(size); !(wanted == window)) {
          window = {};
          session->resize(wanted);
          window = wanted;
        }
        planned = size;
      }
      tiler.run(stage, frames.first, frames.second);
    });
  }

  Bundle bundle;
  Tiler tiler;
  std::string backend;
  std::unique_ptr<Session> session;
  Size planned, window;
};

Upscaler::Upscaler(const std::string& bundle, const Options& options)
    : state_(std::make_unique<State>(bundle, options)) {}
Upscaler::Upscaler(Upscaler&&) noexcept = default;
Upscaler& Upscaler::operator=(Upscaler&&) noexcept = default;
Upscaler::~Upscaler() = default;

int Upscaler::scale() const { return state_->bundle.scale; }
const std::string& Upscaler::backend() const { return state_->backend; }
bool Upscaler::exact() const { return state_->tiler.exact(); }
Verification Upscaler::verify() { return verify_bundle(*this, state_->bundle); }

void Upscaler::upscale(const Input& input, const Output& output) {
  state_->upscale(*state_->session, input, output);
}

void Upscaler::upscale_on_device(const Input& input, const Output& output, void* cuda_stream) {
  state_->upscale(state_->session->on_device(cuda_stream), input, output);
}

void Upscaler::rerun_runtime() {
  if (!state_->planned.pixels()) throw Error("There is no frame to repeat. Call upscale() first.");
  for (std::size_t i = 0; i < state_->tiler.windows(); ++i) state_->session->run();
}

}  // namespace srdeploy
