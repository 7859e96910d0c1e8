#include <NvInfer.h>
#include <NvOnnxParser.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "plan_cache.hpp"
#include "session.hpp"
#include "tiles.hpp"

static_assert(NV_TENSORRT_VERSION >= 100300, "TensorRT 10.3 or later is needed");

namespace srdeploy {
namespace {

using namespace nvinfer1;

// One for the process, because TensorRT keeps the first logger that it is given.
class Log final : public ILogger {
 public:
  void log(Severity severity, const char* message) noexcept override {
    const std::lock_guard lock(mutex_);
    if (severity <= Severity::kERROR && first_.empty()) first_ = message;
  }
  std::string take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(first_, "");
  }

 private:
  std::mutex mutex_;
  std::string first_;
} logger;

void check(cudaError_t status) {
  if (status != cudaSuccess)
    throw Error(std::string("CUDA failed: ") + cudaGetErrorString(status) +
                ". Check the driver and free memory, or use a smaller tile.");
}

void require(bool succeeded, const char* step) {
  if (!succeeded)
    throw Error(std::string("TensorRT could not ") + step + " (" + logger.take() +
                "). Try a smaller tile, or another backend.");
}

template <class T>
std::unique_ptr<T> own(T* made, const char* step) {
  require(made, step);
  return std::unique_ptr<T>(made);
}

Dims4 dims(Format format, Size size) {
  const Shape s = tensor_shape(format, size);
  return {s[0], s[1], s[2], s[3]};
}

std::string build_plan(const Bundle& bundle, Size least, Size usual, Size largest) {
  const auto builder = own(createInferBuilder(logger), "start");
#if NV_TENSORRT_MAJOR < 11
  const auto typed = 1u << static_cast<unsigned>(NetworkDefinitionCreationFlag::kSTRONGLY_TYPED);
#else
  const auto typed = 0u;  // Every network is.
#endif
  const auto network = own(builder->createNetworkV2(typed), "create a network");
  const auto parser = own(nvonnxparser::createParser(*network, logger), "create a parser");
  const std::string graph = bundle.read(bundle.graph);
  require(parser->parse(graph.data(), graph.size()), "read the graph");
  const auto config = own(builder->createBuilderConfig(), "configure the build");
  config->clearFlag(BuilderFlag::kTF32);
  IOptimizationProfile* profile = builder->createOptimizationProfile();
  profile->setDimensions("input", OptProfileSelector::kMIN, dims(bundle.format, least));
  profile->setDimensions("input", OptProfileSelector::kOPT, dims(bundle.format, usual));
  profile->setDimensions("input", OptProfileSelector::kMAX, dims(bundle.format, largest));
  config->addOptimizationProfile(profile);
  const auto plan = own(builder->buildSerializedNetwork(*network, *config), "build a plan");
  return {static_cast<const char*>(plan->data()), plan->size()};
}

using Memory = std::unique_ptr<void, cudaError_t (*)(void*)>;

struct DeviceStage final : Stage {
  void run() override { require(context->enqueueV3(stream), "run"); }
  void copy(std::uint8_t* to, std::size_t to_pitch, const std::uint8_t* from,
            std::size_t from_pitch, std::size_t bytes, int rows) override {
    check(cudaMemcpy2DAsync(to, to_pitch, from, from_pitch, bytes, rows, cudaMemcpyDefault, stream));
  }
  std::unique_ptr<IExecutionContext> context;
  cudaStream_t stream = nullptr;
};

class TensorRtSession final : public Session {
 public:
  TensorRtSession(const Bundle& bundle, Size largest, const std::string& cache) : bundle_(bundle) {
    int device = 0;
    cudaDeviceProp gpu{};
    check(cudaGetDevice(&device));
    check(cudaGetDeviceProperties(&gpu, device));
    const Size least = bundle.frozen_size.value_or(Size{bundle.min_side, bundle.min_side});
    const auto fit = [&](int wanted, int most) {
      return std::min(most, std::max(bundle.min_side, round_up(wanted, bundle.size_multiple)));
    };
    const Size usual{fit(bundle.usual_size.width, largest.width),
                     fit(bundle.usual_size.height, largest.height)};
    const std::string key = bundle.hashes.at(bundle.graph) + " " + usual.text() + " " +
                            largest.text() + " " + std::to_string(getInferLibVersion()) + "." +
                            std::to_string(getInferLibBuildVersion()) + " " + gpu.name;
    const std::string plan =
        cached_plan(cache, key, [&] { return build_plan(bundle, least, usual, largest); });
    runtime_ = own(createInferRuntime(logger), "start");
    engine_ = own(runtime_->deserializeCudaEngine(plan.data(), plan.size()), "load the plan");
    device_.context = own(engine_->createExecutionContext(), "reserve memory");

    // All memory is taken now, since allocating later would synchronise the device.
    const std::size_t low = frame_bytes(bundle.format, largest);
    const std::size_t high = frame_bytes(bundle.format, largest * bundle.scale);
    input = allocate(low, cudaMallocHost, cudaFreeHost);
    output = allocate(high, cudaMallocHost, cudaFreeHost);
    device_.input = allocate(low, cudaMalloc, cudaFree);
    device_.output = allocate(high, cudaMalloc, cudaFree);
    require(device_.context->setTensorAddress("input", device_.input) &&
                device_.context->setTensorAddress("output", device_.output), "bind the buffers");
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    stream_.reset(stream);
  }

  void resize(Size window) override {
    require(device_.context->setInputShape("input", dims(bundle_.format, window)), "take this size");
    const Dims made = device_.context->getTensorShape("output");
    const Dims4 expected = dims(bundle_.format, window * bundle_.scale);
    require(made.nbDims == 4 && std::equal(made.d, made.d + 4, expected.d), "match the scale");
    window_ = window;
  }

  void run() override {
    const std::size_t low = frame_bytes(bundle_.format, window_);
    const std::size_t high = frame_bytes(bundle_.format, window_ * bundle_.scale);
    check(cudaMemcpyAsync(device_.input, input, low, cudaMemcpyHostToDevice, stream_.get()));
    on_device(stream_.get()).run();
    check(cudaMemcpyAsync(output, device_.output, high, cudaMemcpyDeviceToHost, stream_.get()));
    check(cudaStreamSynchronize(stream_.get()));
  }

  Stage& on_device(void* cuda_stream) override {
    device_.stream = static_cast<cudaStream_t>(cuda_stream);
    return device_;
  }

 private:
  std::uint8_t* allocate(std::size_t bytes, cudaError_t (*take)(void**, std::size_t),
                         cudaError_t (*give_back)(void*)) {
    void* address = nullptr;
    check(take(&address, bytes));
    return static_cast<std::uint8_t*>(memory_.emplace_back(address, give_back).get());
  }

  const Bundle& bundle_;
  std::vector<Memory> memory_;
  std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)> stream_{nullptr, cudaStreamDestroy};
  std::unique_ptr<IRuntime> runtime_;
  std::unique_ptr<ICudaEngine> engine_;
  DeviceStage device_;
  Size window_;
};

}  // namespace

// Without a driver TensorRT crashes instead of failing, so this is asked first.
bool cuda_device_present() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
}

std::unique_ptr<Session> open_tensorrt(const Bundle& bundle, Size largest, std::string cache) {
  if (!cuda_device_present())
    throw Error("The tensorrt backend needs an NVIDIA GPU and driver, and found none. Use auto.");
  return std::make_unique<TensorRtSession>(bundle, largest, cache);
}

}  // namespace srdeploy
